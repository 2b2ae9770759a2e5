"""Array work on threads, which suffice since NumPy, OpenCV, hashing and file access all release the GIL."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from udcsit_datasets.io.resources import count_usable_cores

_MAX_MMAP_THRESHOLD_BYTES = 31 * 2**20
"""Slightly below the limit of glibc's dynamic threshold."""


def raise_allocator_thresholds() -> None:
    """Make glibc reuse the memory of temporary arrays, which it would otherwise unmap and fault in for every pair.

    Freeing one large block raises its dynamic mmap threshold to that size, and its trim threshold to twice that (see
    mallopt(3)). The block is never accessed, and thresholds that the user has set stay in effect.
    """
    np.empty(_MAX_MMAP_THRESHOLD_BYTES, np.uint8)


def map_on_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` in the order of `items`, with at most `workers` calls pending (default: one per core)."""
    thread_count = workers or count_usable_cores()
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=thread_count)
