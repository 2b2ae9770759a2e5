"""Shards have the bytes that `datasets` and Arrow would write, and their disk writes run in the background."""

import base64
import errno
import fcntl
import hashlib
import json
import mmap
import os
import threading
from contextlib import closing

import datasets
import numpy as np
import pyarrow as pa
import pytest
import xxhash

from support.pairs import make_source, run_python
from udcsit_builder.storage import hashed_file
from udcsit_builder.storage.hashed_file import HashedFile
from udcsit_builder.storage.writer import ShardWriter
from udcsit_datasets.format.manifest import CONFIGS
from udcsit_datasets.format.schema import SplitSchema, build_arrow_schema, describe_features

BUFFER_BYTES = 2 * mmap.PAGESIZE
CONTENT = np.random.default_rng(0).bytes(12 * BUFFER_BYTES + 5)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shard"


@pytest.fixture
def file(path, monkeypatch):
    """A `HashedFile` with small buffers, which flushes after each one."""
    monkeypatch.setattr(hashed_file, "_BUFFER_BYTES", BUFFER_BYTES)
    monkeypatch.setattr(hashed_file, "_FLUSH_INTERVAL_BYTES", BUFFER_BYTES)
    with closing(HashedFile(path)) as opened_file:
        yield opened_file


def assert_writes_content(file, path, content=CONTENT):
    for start in range(0, len(content), 20_001):
        file.write(content[start : start + 20_001])
    assert file.finalize() == hashlib.sha256(content).hexdigest()
    assert path.read_bytes() == content


@pytest.mark.parametrize("size", [0, 1, BUFFER_BYTES, BUFFER_BYTES + 1, len(CONTENT)])
def test_file_has_its_content_and_hash(file, path, size):
    assert_writes_content(file, path, CONTENT[:size])


def test_short_writes_are_continued(file, path, monkeypatch):
    write = os.write
    monkeypatch.setattr(os, "write", lambda descriptor, content: write(descriptor, content[:3001]))
    assert_writes_content(file, path)


def test_rejected_direct_write_falls_back_to_page_cache(file, path, monkeypatch):
    write = os.write

    def reject_direct_write(descriptor, content):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & getattr(os, "O_DIRECT", 0):
            raise OSError(errno.EINVAL, "Invalid argument")
        return write(descriptor, content)

    monkeypatch.setattr(os, "write", reject_direct_write)
    assert_writes_content(file, path)


@pytest.mark.parametrize("size", [BUFFER_BYTES, len(CONTENT)])
@pytest.mark.parametrize("function_name", ["write", "fsync"])
def test_transient_background_error_is_raised(file, monkeypatch, function_name, size):
    function = getattr(os, function_name)

    def fail_once(*arguments):
        monkeypatch.setattr(os, function_name, function)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, function_name, fail_once)
    with pytest.raises(OSError, match="No space left"):
        file.write(CONTENT[:size])
        file.finalize()


def test_write_returns_while_disk_is_blocked(file, path, monkeypatch):
    write = os.write
    is_disk_ready = threading.Event()

    def write_when_ready(descriptor, content):
        assert is_disk_ready.wait(timeout=30)
        return write(descriptor, content)

    monkeypatch.setattr(os, "write", write_when_ready)
    file.write(CONTENT[: 3 * BUFFER_BYTES])
    assert path.stat().st_size == 0
    is_disk_ready.set()
    file.finalize()
    assert path.read_bytes() == CONTENT[: 3 * BUFFER_BYTES]


def test_array_rows_are_written_like_nested_lists(tmp_path):
    schema = pa.schema({"id": pa.string(), "lq": pa.list_(pa.list_(pa.uint16()))})
    frames = np.arange(45, dtype=np.uint16).reshape(3, 3, 5)
    rows = [{"id": str(index), "lq": frame.T} for index, frame in enumerate(frames)]
    with ShardWriter(tmp_path, schema) as writer:
        writer.write_rows(rows)
        shard = writer.finalize_shard(tmp_path, "train/pairs")
    expected = pa.BufferOutputStream()
    with pa.ipc.new_stream(expected, schema) as stream:
        batch = pa.RecordBatch.from_pylist([row | {"lq": row["lq"].tolist()} for row in rows], schema)
        checksums = b"".join(xxhash.xxh3_64_digest(frame.T.tobytes())[:3:-1] for frame in frames)  # One band each.
        stream.write_batch(batch, {"udcsit:band_checksums:lq": base64.b64encode(checksums)})
    assert (tmp_path / shard.path).read_bytes() == expected.getvalue().to_pybytes()


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(
    "options", [{}, {"has_mask": True}, {"has_gt": False}, {"fixed_size": False, "has_mask": True}, {"compact": True}]
)
def test_schema_serializes_like_upstream_features(options, config):
    schema = SplitSchema((4, 32, 48), "uint16", **options)
    features = datasets.Features.from_dict(json.loads(json.dumps(describe_features(schema, config))))
    assert build_arrow_schema(schema, config).serialize() == features.arrow_schema.serialize()


def test_build_does_not_import_datasets(tmp_path):
    make_source(tmp_path / "source", [1])
    code = "import sys; from udcsit_builder import build; build(*sys.argv[1:]); assert 'datasets' not in sys.modules"
    run_python("-c", code, tmp_path / "source", tmp_path / "output")
