"""The cache of byte ranges stays within its bound, and returns a block exactly as it was written or not at all."""

import errno
import multiprocessing
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from udcsit_datasets.io.block_cache import BlockCache, CacheEntry

BOUNDARIES = np.cumsum([0, 5000, 0, 30, 9000, 4096, 12000])
ALL_BLOCKS = range(len(BOUNDARIES) - 1)
RUNS = st.tuples(st.sampled_from(ALL_BLOCKS), st.sampled_from(ALL_BLOCKS)).map(
    lambda indices: range(min(indices), max(indices) + 1)
)


def create_entry(entry_number):
    return CacheEntry(f"entry-{entry_number}", BOUNDARIES[:-1], BOUNDARIES[1:])


def generate_content(entry_number, run):
    return np.random.default_rng(entry_number).bytes(BOUNDARIES[-1])[BOUNDARIES[run.start] : BOUNDARIES[run.stop]]


def write_run(cache, entry_number, run=ALL_BLOCKS):
    cache.write_blocks(create_entry(entry_number), {run: generate_content(entry_number, run)})


def list_cached_blocks(cache, entry_number):
    """Return the indices of an entry's cached blocks, and assert that their contents are correct."""
    chunks = cache.read_blocks(create_entry(entry_number), [ALL_BLOCKS])
    for index, chunk in chunks.items():
        assert chunk == generate_content(entry_number, range(index, index + 1))
    return sorted(chunks)


def measure_disk_usage(directory):
    return sum(path.stat().st_blocks * 512 for path in directory.glob("*.blocks"))


def write_and_read_random_runs(directory, max_bytes, seed):
    cache = BlockCache(directory, max_bytes)
    rng = np.random.default_rng(seed)
    for entry_number, first_block in rng.integers(len(ALL_BLOCKS), size=(100, 2)).tolist():
        write_run(cache, entry_number, ALL_BLOCKS[first_block : first_block + 2])
        list_cached_blocks(cache, entry_number)


def test_only_written_blocks_are_present(tmp_path):
    write_run(BlockCache(tmp_path), 0, range(1, 4))
    assert list_cached_blocks(BlockCache(tmp_path), 0) == [1, 2, 3]
    assert list_cached_blocks(BlockCache(tmp_path), 1) == []


@given(st.integers(1, 150_000), st.lists(st.tuples(st.integers(0, 1), st.integers(0, 7), RUNS), max_size=20))
def test_disk_usage_never_exceeds_max_bytes(max_bytes, writes):
    with tempfile.TemporaryDirectory() as name:
        caches = [BlockCache(Path(name), max_bytes) for _ in range(2)]
        for cache_index, entry_number, run in writes:
            write_run(caches[cache_index], entry_number, run)
            assert measure_disk_usage(Path(name)) <= max_bytes
            list_cached_blocks(caches[1 - cache_index], entry_number)


def test_least_recently_used_entry_is_evicted(tmp_path):
    cache = BlockCache(tmp_path, 90_000)
    for entry_number, access_time in enumerate([2000, 1000]):
        write_run(cache, entry_number)
        os.utime(tmp_path / f"entry-{entry_number}.blocks", (access_time, 0))
    write_run(cache, 2)
    assert [bool(list_cached_blocks(cache, entry_number)) for entry_number in range(3)] == [True, False, True]


def test_concurrent_processes_read_correct_blocks_and_keep_bound(tmp_path):
    max_bytes = 80_000
    with multiprocessing.get_context("fork").Pool(3) as pool:
        pool.starmap(write_and_read_random_runs, [(tmp_path, max_bytes, seed) for seed in range(3)])
    assert 0 < measure_disk_usage(tmp_path) <= max_bytes


@given(st.integers(0, int(BOUNDARIES[-1])), st.binary(max_size=64), st.booleans())
def test_corrupt_entry_is_a_miss_and_can_be_rewritten(offset, garbage, is_truncated):
    with tempfile.TemporaryDirectory() as name:
        cache = BlockCache(Path(name))
        write_run(cache, 0)
        with Path(name, "entry-0.blocks").open("r+b") as file:
            file.seek(offset)
            file.write(garbage)
            if is_truncated:
                file.truncate()
        list_cached_blocks(cache, 0)
        write_run(cache, 0)
        assert list_cached_blocks(cache, 0) == list(ALL_BLOCKS)


def test_entry_under_another_key_is_a_miss(tmp_path):
    cache = BlockCache(tmp_path)
    write_run(cache, 0)
    (tmp_path / "entry-0.blocks").rename(tmp_path / "entry-1.blocks")
    assert list_cached_blocks(cache, 1) == []


@pytest.mark.parametrize("content", [b"", bytes(8), b"\xff" * 8, b"abc"])
def test_corrupt_usage_file_is_recounted(tmp_path, content):
    for entry_number in range(4):
        write_run(BlockCache(tmp_path, 80_000), entry_number)
        assert measure_disk_usage(tmp_path) <= 80_000
        (tmp_path / "usage").write_bytes(content)


@pytest.mark.parametrize(("function_name", "error_number"), [("pwrite", errno.ENOSPC), ("open", errno.EROFS)])
def test_unwritable_cache_keeps_serving_its_blocks(tmp_path, monkeypatch, function_name, error_number):
    cache = BlockCache(tmp_path)
    write_run(cache, 0)
    original_function = getattr(os, function_name)

    def fail_unless_reading(target, argument, *arguments):
        if argument == os.O_RDONLY:
            return original_function(target, argument, *arguments)
        raise OSError(error_number, os.strerror(error_number))

    with monkeypatch.context() as context:
        context.setattr(os, function_name, fail_unless_reading)
        write_run(cache, 1)
        assert list_cached_blocks(cache, 0) == list(ALL_BLOCKS)
        assert list_cached_blocks(cache, 1) == []


def test_max_bytes_of_zero_writes_nothing(tmp_path):
    write_run(BlockCache(tmp_path / "blocks", 0), 0)
    assert not list(tmp_path.iterdir())
