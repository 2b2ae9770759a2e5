"""Errors of a server are retried or named, and never cause wrong pixels, a hang or a message with credentials."""

import base64
import logging
import math
import subprocess
import sys
import time
import traceback
from email.utils import formatdate

import numpy as np
import pyarrow as pa
import pytest
import tenacity

from support import http_server
from support.http_server import FileServer, corrupt_byte, respond_with_status
from support.pairs import read_directory
from support.remote_datasets import (
    TRAIN_SHARD_PATTERN,
    assert_source_patches,
    build_remote_dataset,
    disable_backoff,
)
from udcsit_datasets import DatasetNotFoundError, UdcsitError, load_dataset
from udcsit_datasets.io import remote
from udcsit_loaders import evaluate, patch_loader

SECRET = "s3cr3t-value"
TRANSIENT_ERRORS = {
    "429": (respond_with_status(429, {"Retry-After": "0"}), "the server answered 429"),
    "503": (respond_with_status(503), "the server answered 503"),
    "522": (respond_with_status(522), "the server answered 522"),
    "disconnect": (http_server.close_connection, "Server disconnected"),
    "truncated": (http_server.truncate_transfer, "the response was truncated"),
    "short": (http_server.send_short_body, "bytes for a range of"),
    "shifted": (http_server.send_shifted_range, "the server sent the range"),
}


@pytest.fixture
def server(monkeypatch):
    disable_backoff(monkeypatch)
    with FileServer() as server:
        yield server


@pytest.fixture
def dataset(request, tmp_path_factory):
    return build_remote_dataset(tmp_path_factory, getattr(request, "param", "compact"))


@pytest.fixture
def url(server, dataset):
    return server.add_directory(dataset.directory)


@pytest.fixture
def read_batches(url, tmp_path):
    """A function that reads the first three full frames."""

    def read_full_frames(location=url, **options):
        return list(patch_loader(location, split="train[:3]", size=None, raw=True, cache_dir=tmp_path, **options))

    return read_full_frames


@pytest.fixture
def shard_content(dataset):
    return (dataset.directory / dataset.first_shard.path).read_bytes()


def find_offset(shard_content, part):
    """Return the offset of a byte in one part of the first record batch."""
    reader = pa.ipc.open_stream(shard_content)
    lq = reader.read_next_batch()["lq"]
    if part == "block":
        content = lq[1]["blosc2"].as_py()
        return shard_content.index(content) + len(content) // 2
    if part == "pixel":
        content = lq.buffers()[-1].to_pybytes()
        return shard_content.index(content) + len(content) - 1
    if part == "band checksum":
        _, metadata = pa.ipc.open_stream(shard_content).read_next_batch_with_custom_metadata()
        return shard_content.index(metadata["udcsit:band_checksums:gt"]) + 100
    if part == "block table":
        return shard_content.index(lq[1]["blocks"].as_py()) + 16
    if part == "frame offset":
        return shard_content.index(lq.field("blosc2").buffers()[1].to_pybytes()) + 8
    if part == "column name":
        return shard_content.index(b"\x02\0\0\0lq\0") + 4
    if part == "header length":
        return 8 + int.from_bytes(shard_content[4:8], "little") + 6
    assert part == "buffer offset"
    file = pa.BufferReader(shard_content)
    pa.ipc.read_message(file)
    body_address = pa.ipc.read_message(file).body.address
    values = lq.buffers()[-1]
    return shard_content.index(np.array([values.address - body_address, values.size], "<i8").tobytes())


def format_error_chain(error):
    """Return the text of `error` and of every error that it refers to, even if a traceback would suppress it."""
    if error is None:
        return ""
    linked_text = format_error_chain(error.__cause__) + format_error_chain(error.__context__)
    return "".join(traceback.format_exception(error)) + repr(error) + linked_text


@pytest.mark.parametrize("name", TRANSIENT_ERRORS)
def test_transient_error_is_retried(dataset, server, read_batches, name):
    injected_error = server.inject_error(TRANSIENT_ERRORS[name][0], TRAIN_SHARD_PATTERN, count=4)
    assert_source_patches(read_batches(), dataset.pairs)
    assert injected_error.remaining_count == 0


@pytest.mark.parametrize("name", TRANSIENT_ERRORS)
def test_persistent_error_names_shard_and_cause(dataset, server, read_batches, name):
    handler, cause = TRANSIENT_ERRORS[name]
    server.inject_error(handler, TRAIN_SHARD_PATTERN, count=math.inf)
    with pytest.raises(UdcsitError, match=f"{dataset.first_shard.path}: .*{cause}"):
        read_batches()


@pytest.mark.parametrize(
    ("path_pattern", "name"), [("tags$", "503"), ("json$", "truncated"), ("annotations/", "truncated")]
)
def test_transient_error_in_metadata_is_retried(dataset, server, read_batches, path_pattern, name):
    injected_error = server.inject_error(TRANSIENT_ERRORS[name][0], path_pattern, count=1)
    assert_source_patches(read_batches(), dataset.pairs)
    assert injected_error.remaining_count == 0


def test_stalled_request_is_retried(dataset, server, read_batches, monkeypatch):
    monkeypatch.setattr(remote, "TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(remote, "_clients", {})
    injected_error = server.inject_error(http_server.stall_response, TRAIN_SHARD_PATTERN)
    assert_source_patches(read_batches(), dataset.pairs)
    assert injected_error.remaining_count == 0


@pytest.mark.parametrize(
    ("header", "expected_seconds"),
    [("7", 7), ("86400", 300), ("soon", 0), (formatdate(time.time() + 86400, usegmt=True), 300)],
    ids=["seconds", "capped", "invalid", "date"],
)
def test_retry_waits_for_retry_after(server, read_batches, monkeypatch, header, expected_seconds):
    delays = []

    async def record_delay(seconds):
        delays.append(seconds)

    retrying_class = tenacity.AsyncRetrying
    monkeypatch.setattr(tenacity, "AsyncRetrying", lambda **options: retrying_class(sleep=record_delay, **options))
    server.inject_error(respond_with_status(429, {"Retry-After": header}), TRAIN_SHARD_PATTERN)
    read_batches()
    assert delays == [expected_seconds]


CORRUPTIONS = pytest.mark.parametrize(
    ("dataset", "part"),
    [
        *(("compact", part) for part in ("block", "block table", "frame offset")),
        *(("plain", part) for part in ("pixel", "band checksum", "column name", "header length", "buffer offset")),
    ],
    indirect=["dataset"],
)


@CORRUPTIONS
def test_corrupt_response_is_fetched_again(dataset, server, read_batches, shard_content, part):
    offset = find_offset(shard_content, part)
    injected_error = server.inject_error(corrupt_byte(offset, 8), dataset.first_shard.path, offset)
    assert_source_patches(read_batches(), dataset.pairs)
    assert injected_error.remaining_count == 0


@CORRUPTIONS
def test_corrupt_shard_is_named_until_it_is_repaired(dataset, server, read_batches, shard_content, part):
    offset = find_offset(shard_content, part)
    server.inject_error(corrupt_byte(offset, 8), dataset.first_shard.path, offset, count=math.inf)
    with pytest.raises(UdcsitError, match=f"{dataset.first_shard.path}: corrupt shard"):
        read_batches()
    server.injected_errors.clear()
    assert_source_patches(read_batches(), dataset.pairs)


@pytest.mark.parametrize("part", ["block", "column name", "header length"])
def test_stream_names_corrupt_shard(dataset, server, url, shard_content, part):
    offset = find_offset(shard_content, part)
    server.inject_error(corrupt_byte(offset, 8), dataset.first_shard.path, offset, count=math.inf)
    with pytest.raises(UdcsitError, match=f"{dataset.first_shard.path}: corrupt shard"):
        list(load_dataset(url, split="train", streaming=True))


def test_stream_names_shard_with_corrupt_metadata_column(dataset, server, url, shard_content):
    offset = shard_content.index(np.float64(1023).tobytes()) + 5
    server.inject_error(corrupt_byte(offset, 8), dataset.first_shard.path, offset, count=math.inf)
    with pytest.raises(UdcsitError, match=f"{dataset.first_shard.path}: corrupt shard"):
        list(load_dataset(url, split="train", streaming=True))


def test_shard_with_other_pairs_is_named(dataset, server, read_batches, shard_content):
    pixel_hash = pa.ipc.open_stream(shard_content).read_all()["pixel_hash"][2].as_py().encode()
    server.files[f"udcsit/{dataset.first_shard.path}"] = shard_content.replace(pixel_hash, pixel_hash[::-1])
    with pytest.raises(UdcsitError, match="its row 2 is not the pair that the manifest lists"):
        read_batches()


@pytest.mark.parametrize("streaming", [True, False])
def test_missing_shard_is_named(dataset, server, read_batches, streaming):
    del server.files[f"udcsit/{dataset.first_shard.path}"]
    with pytest.raises(DatasetNotFoundError, match=f"{dataset.first_shard.path}: no such file"):
        read_batches(streaming=streaming)


@pytest.mark.parametrize(("streaming", "size"), [(True, 0), (True, 100_000), (False, 100_000)])
def test_truncated_shard_is_named(dataset, server, read_batches, shard_content, streaming, size):
    server.files[f"udcsit/{dataset.first_shard.path}"] = shard_content[:size]
    with pytest.raises(UdcsitError, match=f"{dataset.first_shard.path}: corrupt shard"):
        read_batches(streaming=streaming)


def test_server_that_ignores_range_supports_only_downloads(dataset, server, read_batches):
    server.inject_error(http_server.ignore_range, TRAIN_SHARD_PATTERN, count=math.inf)
    with pytest.raises(UdcsitError, match=r"ignores the Range header.*streaming=False"):
        read_batches()
    assert_source_patches(read_batches(streaming=False), dataset.pairs)


def test_redirect_to_other_origin_keeps_range_and_drops_credentials(dataset, server, read_batches):
    with FileServer(server.files) as other_server:
        server.inject_error(
            lambda _, request, __: http_server.Response(
                302, headers={"Location": f"{other_server.url}/{request.path}"}
            ),
            count=math.inf,
        )
        batches = read_batches(storage_options={"headers": {"Authorization": SECRET, "X-Api-Key": SECRET}})
    assert_source_patches(batches, dataset.pairs)
    assert SECRET not in repr(other_server.request_log)


@pytest.fixture(params=["userinfo", "query", "storage_options"])
def credentials(request, server, url):
    """The location and the storage options with which the server grants access."""
    query = f"signature={SECRET}%2F%7E"
    authorization = "Basic " + base64.b64encode(f"user:{SECRET}".encode()).decode()
    server.is_authorized = lambda request: (
        request.query == query or request.headers.get("Authorization") in (authorization, SECRET)
    )
    return {
        "userinfo": (url.replace("//", f"//user:{SECRET}@"), None),
        "query": (f"{url}?{query}", None),
        "storage_options": (url, {"headers": {"Authorization": SECRET}}),
    }[request.param]


def test_credentials_grant_access_and_are_not_recorded(dataset, credentials, tmp_path_factory, caplog):
    location, storage_options = credentials
    cache_directory = tmp_path_factory.mktemp("cache")
    options = {"storage_options": storage_options, "cache_dir": cache_directory}
    caplog.set_level(logging.DEBUG)
    loader = patch_loader(location, size=32, raw=True, **options)
    assert_source_patches(loader, dataset.pairs)
    scores = evaluate(None, location, progress=False, **options)
    split = load_dataset(location, split="validation", **options)
    stream = load_dataset(location, split="validation", streaming=True, **options)

    outputs = [caplog.text, str(scores), vars(scores), loader.dataset.pairs.__reduce__(), split.info, stream.info]
    assert SECRET not in repr([*outputs, read_directory(cache_directory)])


@pytest.mark.parametrize(
    ("path_pattern", "status"),
    [("json$", 403), ("annotations/", 404), ("annotations/", 503), (TRAIN_SHARD_PATTERN, 503)],
)
def test_errors_do_not_contain_credentials(server, url, read_batches, caplog, path_pattern, status):
    caplog.set_level(logging.DEBUG)
    server.inject_error(respond_with_status(status), path_pattern, count=math.inf)
    location = url.replace("//", f"//user:{SECRET}@") + f"?signature={SECRET}"
    with pytest.raises(UdcsitError, match=url) as error_info:
        read_batches(location, storage_options={"headers": {"X-Api-Key": SECRET}})
    assert SECRET not in format_error_chain(error_info.value) + caplog.text


@pytest.mark.parametrize("template", ["{0}@{1}", "user:{0}/{0}@{1}/a", "user:{0}?{0}@{1}/a", "user:{0}#{0}@{1}/a"])
def test_error_for_unusual_userinfo_does_not_contain_it(server, template):
    location = "http://" + template.format(SECRET, server.url.removeprefix("http://"))
    with pytest.raises(UdcsitError) as error_info:
        patch_loader(location)
    assert SECRET not in format_error_chain(error_info.value)


EXIT_SCRIPT = """
import pathlib, sys, time
from udcsit_loaders import patch_loader

url, repo, cache_directory = sys.argv[1:]
options = {"size": None, "batch_size": 1, "streaming": True}
hub_batches = iter(patch_loader(repo, cache_dir=f"{cache_directory}/hub", **options))
for _ in range(5):  # The next frame is in the second shard, whose resolution stalls.
    next(hub_batches)

loader = patch_loader(url, split="validation", cache_dir=f"{cache_directory}/url", **options)
list(loader)
assert "datasets" not in sys.modules
for path in pathlib.Path(cache_directory).glob("url/*/blocks/*-1.blocks"):  # A decoding thread must fetch this frame.
    path.write_bytes(b"x" * 1000)
print(flush=True)
sys.stdin.readline()
for batch in loader:
    sys.stdin.readline()
    break
"""


def test_process_exits_while_requests_are_stalled(dataset, server, url, hub, tmp_path):
    files = read_directory(dataset.directory)
    hub.create_repo("lab/stalled", files=files)
    (second_shard,) = (path for path in files if TRAIN_SHARD_PATTERN in path and path != dataset.first_shard.path)
    hub.injected_errors = [(second_shard, "stall")] * 20
    command = [sys.executable, "-c", EXIT_SCRIPT, url, "lab/stalled", tmp_path]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as process:

        def stall_and_continue_script(server, request, response):
            process.stdin.write("\n")
            process.stdin.flush()
            http_server.stall_response(server, request, response)

        try:
            assert process.stdout.readline(), process.stderr.read()
            server.inject_error(stall_and_continue_script, count=math.inf)
            print(file=process.stdin, flush=True)
            assert process.wait(timeout=25) == 0
            assert process.stderr.read() == ""
        finally:
            process.kill()
