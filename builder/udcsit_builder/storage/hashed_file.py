"""A new file that is hashed as it is written, and whose disk writes overlap with the caller's work.

The content passes through a few buffers, which a background thread writes with direct I/O if the file system has it.
That bypasses the page cache, whose allocation and writeback cost more CPU time than the copy. A second thread flushes
the file periodically, so that the disk's own cache holds little when the file is finalized.
"""

import errno
import fcntl
import hashlib
import mmap
import os
from collections import deque
from collections.abc import Buffer
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from udcsit_datasets.io.resources import allocate_pooled_array

_BUFFER_BYTES = 8 * 2**20
_MAX_PENDING_WRITES = 4
_FLUSH_INTERVAL_BYTES = 64 * 2**20
_O_DIRECT = getattr(os, "O_DIRECT", 0)


class HashedFile:
    """A write-only file object. A failed disk write raises its OSError from a later `write`, or from `finalize`."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._hasher = hashlib.sha256()
        self._write_executor = ThreadPoolExecutor(1)
        self._flush_executor = ThreadPoolExecutor(1)
        self._last_flush: Future[None] | None = None
        self._unflushed_bytes = 0
        self._pending_writes: deque[tuple[Future[None], np.ndarray]] = deque()
        self._buffer = _allocate_aligned_buffer()
        self._buffered_bytes = 0
        self._set_direct_io(True)

    @property
    def closed(self) -> bool:
        """Whether the file is closed."""
        return self._file.closed

    def write(self, content: Buffer) -> None:
        """Append `content`. This blocks only while all buffers are waiting for the disk."""
        remaining = np.frombuffer(content, np.uint8)
        while len(remaining):
            destination = self._buffer[self._buffered_bytes :][: len(remaining)]
            destination[:] = remaining[: len(destination)]
            remaining = remaining[len(destination) :]
            self._buffered_bytes += len(destination)
            if self._buffered_bytes == _BUFFER_BYTES:
                self._submit_buffer()

    def finalize(self) -> str:
        """Flush the entire content to the disk, and return its SHA-256 in hexadecimal."""
        tail = self._buffer[: self._buffered_bytes].data
        self._hasher.update(tail)
        for future, _ in self._pending_writes:
            future.result()
        self._set_direct_io(False)  # It requires a length that is a multiple of the block size.
        self._write_to_disk(tail)
        self._wait_for_flush()
        os.fsync(self._file.fileno())
        return self._hasher.hexdigest()

    def close(self) -> None:
        """Close the file. Unless it was finalized, its content is incomplete."""
        self._write_executor.shutdown(cancel_futures=True)
        self._flush_executor.shutdown()
        self._pending_writes.clear()
        self._file.close()

    def _submit_buffer(self) -> None:
        """Start writing the full buffer, hash it, and replace it with a free one."""
        future = self._write_executor.submit(self._write_in_background, self._buffer.data)
        self._pending_writes.append((future, self._buffer))
        self._hasher.update(self._buffer.data)
        oldest_future, oldest_buffer = self._pending_writes[0]
        if oldest_future.done() or len(self._pending_writes) >= _MAX_PENDING_WRITES:
            oldest_future.result()
            self._pending_writes.popleft()
            self._buffer = oldest_buffer
        else:
            self._buffer = _allocate_aligned_buffer()
        self._buffered_bytes = 0

    def _write_in_background(self, content: memoryview) -> None:
        """Write `content`, and start a flush if one is due and none is running."""
        self._write_to_disk(content)
        self._unflushed_bytes += len(content)
        is_flushing = self._last_flush is not None and not self._last_flush.done()
        if self._unflushed_bytes >= _FLUSH_INTERVAL_BYTES and not is_flushing:
            self._wait_for_flush()
            self._last_flush = self._flush_executor.submit(os.fsync, self._file.fileno())
            self._unflushed_bytes = 0

    def _wait_for_flush(self) -> None:
        """Raise the error of the last flush, if any. The kernel reports it only once, so a later fsync may succeed."""
        if self._last_flush:
            self._last_flush.result()

    def _write_to_disk(self, content: memoryview) -> None:
        while content:
            try:
                written_bytes = os.write(self._file.fileno(), content)
            except OSError as error:
                # A file system may accept the flag and reject the write, as all do after an unaligned short write.
                if error.errno != errno.EINVAL:
                    raise
                self._set_direct_io(False)
                written_bytes = os.write(self._file.fileno(), content)
            content = content[written_bytes:]

    def _set_direct_io(self, is_enabled: bool) -> None:
        """Enable or disable direct I/O. This has no effect on a file system that lacks it."""
        with suppress(OSError):
            flags = fcntl.fcntl(self._file, fcntl.F_GETFL)
            fcntl.fcntl(self._file, fcntl.F_SETFL, flags | _O_DIRECT if is_enabled else flags & ~_O_DIRECT)


def _allocate_aligned_buffer() -> np.ndarray:
    """Allocate `_BUFFER_BYTES` at a page boundary, as direct I/O requires."""
    memory = allocate_pooled_array((_BUFFER_BYTES + mmap.PAGESIZE,), np.uint8)
    padding = -memory.ctypes.data % mmap.PAGESIZE
    return memory[padding : padding + _BUFFER_BYTES]
