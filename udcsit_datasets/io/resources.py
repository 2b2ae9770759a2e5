"""Operating-system resources: pooled memory, read-ahead advice for mapped shards, and the CPU count.

Without advice, the kernel reads megabytes around every page fault in a mapping, one request at a time.
"""

import ctypes
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

_MAX_PREFETCH_BYTES = 128 * 1024
"""Per request. Linux truncates a request to the disk's read-ahead size, which may be as small as this."""

# `mmap.madvise` works only on Python's own mappings, and the shards are mapped by Arrow.
_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def allocate_pooled_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Allocate an uninitialized array from Arrow's memory pool.

    The pool reuses freed memory. Page faults on new memory would cost as much as a copy.
    """
    buffer = pa.allocate_buffer(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(buffer, dtype).reshape(shape)


@contextmanager
def disable_read_ahead(mapping: pa.Buffer) -> Iterator[None]:
    """Disable the kernel's read-ahead for `mapping` inside the context."""
    _advise_kernel(mapping.address, mapping.size, mmap.MADV_RANDOM)
    try:
        yield
    finally:
        _advise_kernel(mapping.address, mapping.size, mmap.MADV_NORMAL)


def prefetch_array(view: np.ndarray) -> None:
    """Start reading the rows of a mapped `view` with at most three dimensions, without waiting for them."""
    planes = view if view.ndim == 3 else [view]
    for plane in planes:
        start, end = np.lib.array_utils.byte_bounds(plane)
        for address in range(start, end, _MAX_PREFETCH_BYTES):
            _advise_kernel(address, min(_MAX_PREFETCH_BYTES, end - address), mmap.MADV_WILLNEED)


def count_usable_cores() -> int:
    """Return the number of cores within this process's affinity and its container's quota."""
    import loky

    return loky.cpu_count()


def _advise_kernel(address: int, length: int, advice: int) -> None:
    page_offset = address % mmap.PAGESIZE
    _libc.madvise(address - page_offset, length + page_offset, advice)
