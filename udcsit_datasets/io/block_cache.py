"""A cache of bounded size for the blocks of remote files, which any number of processes can use at once.

An entry, such as one frame, is a sparse file: a checksum for each block, and then the blocks at their original offsets.
A block is present if it matches its checksum, so readers need no lock, and an interrupted write is only a cache miss.
A key-value store would need one transaction per block, which costs more CPU time than fetching it.
"""

import fcntl
import os
import shutil
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import xxhash

DEFAULT_MAX_BYTES = 32 * 10**9
"""Enough for all of UDC-SIT in compact form."""

_SUFFIX = ".blocks"
_USAGE_FILENAME = "usage"
_CHECKSUM_DTYPE = np.dtype("<u8")
_USAGE = struct.Struct("<Q")
_STAT_BLOCK_BYTES = 512
_RETAINED_FRACTION = 0.9
"""The fraction of the maximum size that an eviction keeps, so that the directory is rarely listed."""

type Chunks = dict[int, memoryview]
"""The bytes of some blocks, by block index."""
type RunContents = Mapping[range, bytes | memoryview]
"""The bytes of the spans of some runs of blocks, by run."""


class CacheEntry:
    """The key of a cache entry, and the byte range of each of its blocks."""

    def __init__(self, key: str, starts: np.ndarray, stops: np.ndarray) -> None:
        self.key = key
        self.starts = starts
        self.stops = stops
        self.checksum_bytes = len(starts) * _CHECKSUM_DTYPE.itemsize
        self.checksum_seed = xxhash.xxh32_intdigest(key.encode())

    def get_span(self, run: range) -> tuple[int, int]:
        """Return the byte range that contains a run of consecutive blocks."""
        start = int(self.starts[run.start])
        return start, max(start, int(self.stops[run.stop - 1]))

    def split_span(self, run: range, content: bytes | memoryview) -> Chunks:
        """Split the content of `get_span(run)` into blocks."""
        starts = self.starts[run.start : run.stop].tolist()
        stops = self.stops[run.start : run.stop].tolist()
        view = memoryview(content)
        base = starts[0]
        return {index: view[start - base : stop - base] for index, start, stop in zip(run, starts, stops, strict=True)}


class BlockCache:
    """The cache in `directory`. A failure to read or write it, as on a full disk, is only a cache miss.

    Args:
        directory: The directory of the entries.
        max_bytes: The maximum disk usage. None selects `DEFAULT_MAX_BYTES`, or half of the available space if less.
    """

    def __init__(self, directory: Path, max_bytes: int | None = None) -> None:
        self._directory = directory
        self._requested_max_bytes = max_bytes
        self._max_bytes: int | None = None
        """Set by the first write, which also recounts the usage in case a crash has left it wrong."""

    def prefetch_blocks(self, entry: CacheEntry, runs: Sequence[range]) -> bool:
        """Start reading blocks from the disk, and return whether all of them have been written."""
        with suppress(OSError), self._open_entry(entry, os.O_RDONLY) as descriptor:
            checksums = _read_checksums(descriptor, entry)
            if any(0 in checksums[run.start : run.stop].tolist() for run in runs):
                return False
            for run in runs:
                start, stop = entry.get_span(run)
                if stop > start and hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(descriptor, entry.checksum_bytes + start, stop - start, os.POSIX_FADV_WILLNEED)
            return True
        return False

    def read_blocks(self, entry: CacheEntry, runs: Sequence[range]) -> Chunks:
        """Return those blocks of `runs` that are present."""
        chunks: Chunks = {}
        with suppress(OSError), self._open_entry(entry, os.O_RDONLY) as descriptor:
            checksums = _read_checksums(descriptor, entry)
            for run in runs:
                expected_checksums = checksums[run.start : run.stop].tolist()
                if not any(expected_checksums):
                    continue
                start, stop = entry.get_span(run)
                content = os.pread(descriptor, stop - start, entry.checksum_bytes + start)
                run_chunks = entry.split_span(run, content).items()
                for (index, chunk), expected in zip(run_chunks, expected_checksums, strict=True):
                    if xxhash.xxh3_64_intdigest(chunk, entry.checksum_seed + index) == expected:
                        chunks[index] = chunk
        return chunks

    def write_blocks(self, entry: CacheEntry, contents: RunContents) -> None:
        """Store the content of the span of each run of blocks. Evict entries if the cache is then full."""
        if self._requested_max_bytes == 0:
            return
        writes = []
        for run, content in contents.items():
            chunks = entry.split_span(run, content).items()
            checksums = [xxhash.xxh3_64_intdigest(chunk, entry.checksum_seed + index) for index, chunk in chunks]
            writes.append((content, entry.checksum_bytes + entry.get_span(run)[0]))
            writes.append((struct.pack(f"<{len(run)}Q", *checksums), run.start * _CHECKSUM_DTYPE.itemsize))
        with suppress(OSError), self._lock_usage_file() as usage_descriptor:
            stored_usage = os.pread(usage_descriptor, _USAGE.size, 0)
            with self._open_entry(entry, os.O_WRONLY | os.O_CREAT) as descriptor:
                previous_blocks = os.fstat(descriptor).st_blocks
                written_bytes = sum(os.pwrite(descriptor, content, offset) for content, offset in writes)
                allocated_bytes = (os.fstat(descriptor).st_blocks - previous_blocks) * _STAT_BLOCK_BYTES
            usage = None
            if len(stored_usage) == _USAGE.size:
                # Some file systems count the blocks of a file only once they are on the disk.
                usage = _USAGE.unpack(stored_usage)[0] + max(allocated_bytes, written_bytes)
            if usage is None or self._max_bytes is None or usage > self._max_bytes:
                usage = self._evict_entries()
            os.pwrite(usage_descriptor, _USAGE.pack(usage), 0)

    @contextmanager
    def _open_entry(self, entry: CacheEntry, flags: int) -> Iterator[int]:
        descriptor = os.open(f"{self._directory}/{entry.key}{_SUFFIX}", flags, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def _lock_usage_file(self) -> Iterator[int]:
        """Yield the descriptor of the file that has the cache's size in bytes, with an exclusive lock."""
        path = f"{self._directory}/{_USAGE_FILENAME}"
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        except FileNotFoundError:
            self._directory.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with suppress(OSError):  # Some cluster file systems have no locks. The size is then approximate.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield descriptor
        finally:
            with suppress(OSError):  # Closing would not unlock it if another thread has forked a child.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _evict_entries(self) -> int:
        """Delete the least recently used entries if the cache is nearly full, and return the remaining usage."""
        entries = []
        for file in os.scandir(self._directory):
            if file.name.endswith(_SUFFIX):
                with suppress(FileNotFoundError):
                    stat = file.stat()
                    entries.append((max(stat.st_atime, stat.st_mtime), stat.st_blocks * _STAT_BLOCK_BYTES, file.path))
        usage = sum(size for _, size, _ in entries)
        self._max_bytes = self._requested_max_bytes
        if self._max_bytes is None:
            self._max_bytes = min(DEFAULT_MAX_BYTES, (usage + shutil.disk_usage(self._directory).free) // 2)
        for _, size, path in sorted(entries):
            if usage <= self._max_bytes * _RETAINED_FRACTION:
                break
            Path(path).unlink(missing_ok=True)
            usage -= size
        return usage


def _read_checksums(descriptor: int, entry: CacheEntry) -> np.ndarray:
    """Return the checksum of each block, which is 0 if the block has not been written."""
    content = os.pread(descriptor, entry.checksum_bytes, 0)
    return np.frombuffer(content.ljust(entry.checksum_bytes, b"\0"), _CHECKSUM_DTYPE)
