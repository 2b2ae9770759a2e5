"""Reading of the batches that a sampler will yield next, on threads, while the training step runs.

It works beneath the DataLoader and only peeks at the sampler, so the order of patches and every saved state are as
without it. The disk or network reads are issued many batches ahead, and the next few batches are also decoded.
"""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, Protocol
from weakref import WeakKeyDictionary, finalize, ref

from udcsit_datasets.io.pair_table import PairTable

from ..sampling.patch import Patch
from .reader import MIN_PATCH_VALUES_FOR_THREADS, BatchReader, LoadedBatch, get_core_count

_MAX_DECODING_THREADS = 4
"""More threads would only contend for the GIL."""
_PREFETCH_THREADS = 2
_MAX_DECODED_BYTES = 512 * 2**20
_MAX_PREFETCHED_BYTES = 512 * 2**20
_PREFETCHED_PATCHES = 128
_BYTES_PER_PAIR_VALUE = 8
"""One float32 in `lq` and one in `gt`."""


class PatchIterator(Protocol):
    """An iterator over patches that can reveal its next items."""

    last_item: Any

    def peek_items(self, start: int, stop: int) -> list[Any]:
        """Return a slice of the items that have yet to be yielded."""


class _PendingBatch:
    """A batch whose reads have been issued, and which may be decoded on another thread."""

    def __init__(self, reader: BatchReader, pairs: PairTable, patches: Sequence[Patch]) -> None:
        self.patches = patches
        self._reader = reader
        self._sources = [pairs] * len(patches)
        self._loaded_batch: Future[LoadedBatch] | None = None
        self._prefetch: Future[list[Future[Any]]] | None = None
        if reader.is_prefetch_useful(pairs):
            prefetch_pool = _get_thread_pool(os.getpid(), _PREFETCH_THREADS, "udcsit-prefetch")
            self._prefetch = prefetch_pool.submit(reader.prefetch_patches, self._sources, patches)

    def start_decoding(self, thread_count: int) -> None:
        """Decode the batch on another thread once its remote requests are complete, so that no thread waits."""
        if self._loaded_batch is not None:
            return
        result: Future[LoadedBatch] = Future()
        self._loaded_batch = result

        def decode_batch() -> None:
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(self._load_batch())
                except BaseException as error:
                    result.set_exception(error)

        def submit_decoding() -> None:
            with suppress(RuntimeError):  # The interpreter is exiting.
                _get_thread_pool(os.getpid(), thread_count, "udcsit-decode").submit(decode_batch)

        if self._prefetch is None:
            submit_decoding()
        else:
            self._prefetch.add_done_callback(lambda future: _call_when_done(_get_requests(future), submit_decoding))

    def finish_batch(self) -> dict[str, Any]:
        """Wait for the batch, or decode it on this thread if decoding has not been started."""
        loaded_batch = self._load_batch() if self._loaded_batch is None else self._loaded_batch.result()
        return self._reader.finish_batch(self._sources, self.patches, loaded_batch, use_shared_memory=False)

    def release_resources(self) -> None:
        """Cancel the work that has not started, and drop the references to the batch and its blocks."""
        prefetch = self._prefetch
        if self._loaded_batch is not None:
            self._loaded_batch.cancel()
        if prefetch is not None and not prefetch.cancel():
            prefetch.add_done_callback(_cancel_requests)
        self._prefetch = None
        self._loaded_batch = None

    def _load_batch(self) -> LoadedBatch:
        prefetch = self._prefetch
        for request in prefetch.result() if prefetch else ():
            request.result()
        return self._reader.load_batch(self._sources, self.patches, use_shared_memory=False, use_threads=False)


class ReadAhead:
    """The queue of the batches that follow those which one iterator has yielded."""

    def __init__(self, reader: BatchReader, pairs: PairTable, iterator: PatchIterator) -> None:
        self._reader = reader
        self._pairs = pairs
        self._get_iterator = ref(iterator)
        self._queue: deque[_PendingBatch] = deque()
        self._is_predictable = True
        finalize(iterator, _release_batches, self._queue, os.getpid()).atexit = False

    def read_batch(self, patches: Sequence[Patch]) -> dict[str, Any]:
        """Return the batch of `patches`, which the iterator has just yielded, and start reading the next batches."""
        if self._queue and self._queue[0].patches != patches:
            # A custom batch sampler regroups the patches, so reading ahead would only waste time.
            _release_batches(self._queue, os.getpid())
            self._is_predictable = False
        if not self._is_predictable:
            return self._reader.read_batch([self._pairs] * len(patches), patches, use_shared_memory=False)
        if not self._queue:
            self._queue.append(_PendingBatch(self._reader, self._pairs, patches))
        self._fill_queue(patches)
        batch = self._queue.popleft()
        try:
            return batch.finish_batch()
        finally:
            batch.release_resources()

    def _fill_queue(self, patches: Sequence[Patch]) -> None:
        """Queue the batches after `patches`, and start decoding the first ones, within the memory limits."""
        pairs = self._pairs
        patch = patches[0]
        batch_size = len(patches)
        channel_count, _, frame_width = pairs.shapes[patch.row]
        patch_values = channel_count * patch.height * patch.width
        # Small patches that need no decompression are mostly Python code, which threads would only slow down.
        uses_threads = pairs.is_compact or pairs.is_remote or patch_values >= MIN_PATCH_VALUES_FOR_THREADS
        thread_count = _count_decoding_threads()
        decoded_count = 0
        if uses_threads:
            max_decoded_count = _MAX_DECODED_BYTES // (batch_size * patch_values * _BYTES_PER_PAIR_VALUE)
            decoded_count = max(1, min(thread_count + 2, max_decoded_count))
        prefetched_count = 0
        if self._reader.is_prefetch_useful(pairs):
            band_bytes = 2 * channel_count * patch.height * frame_width * pairs.dtype.itemsize
            prefetched_count = max(1, min(_PREFETCHED_PATCHES, _MAX_PREFETCHED_BYTES // band_bytes) // batch_size)

        def start_decoding() -> None:
            for batch in islice(self._queue, decoded_count + 1 if uses_threads else 0):
                batch.start_decoding(thread_count)

        start_decoding()
        iterator = self._get_iterator()
        while iterator is not None and len(self._queue) <= max(decoded_count, prefetched_count):
            start = (len(self._queue) - 1) * batch_size
            next_patches = iterator.peek_items(start, start + batch_size)
            if not next_patches:
                break
            self._queue.append(_PendingBatch(self._reader, pairs, next_patches))
        start_decoding()


class ReadAheadRegistry:
    """The `ReadAhead` of each live iterator over a dataset. A copy in another process is empty."""

    def __init__(self) -> None:
        self._read_aheads: WeakKeyDictionary[PatchIterator, ReadAhead] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAheadRegistry, ()

    def add_iterator(self, iterator: PatchIterator, read_ahead: ReadAhead) -> None:
        """Keep `read_ahead` for as long as `iterator` exists."""
        self._read_aheads[iterator] = read_ahead

    def find_read_ahead(self, item: object) -> ReadAhead | None:
        """Return the `ReadAhead` of the iterator that has just yielded `item`. A worker's copy of it matches none."""
        return next((value for iterator, value in self._read_aheads.items() if iterator.last_item is item), None)


def _count_decoding_threads() -> int:
    """Return this process's part of the CPU quota, which the ranks on one machine divide among themselves."""
    local_rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return max(1, min(get_core_count() // local_rank_count, _MAX_DECODING_THREADS))


@cache
def _get_thread_pool(pid: int, thread_count: int, name: str) -> ThreadPoolExecutor:
    """Return a thread pool of process `pid`. A forked child needs its own, since it inherits no threads."""
    return ThreadPoolExecutor(thread_count, name)


def _call_when_done(futures: Sequence[Future[Any]], callback: Callable[[], None]) -> None:
    """Call `callback` once all `futures` are done, without blocking."""
    pending_futures = [future for future in futures if not future.done()]
    if pending_futures:
        # A callback that referred to its own future would keep the blocks in memory until a garbage collection.
        pending_futures.pop().add_done_callback(lambda _: _call_when_done(pending_futures, callback))
    else:
        callback()


def _get_requests(prefetch: Future[list[Future[Any]]]) -> list[Future[Any]]:
    """Return the remote requests of a prefetch that is done. If it failed, `_load_batch` raises its error."""
    return [] if prefetch.cancelled() or prefetch.exception() else prefetch.result()


def _cancel_requests(prefetch: Future[list[Future[Any]]]) -> None:
    for request in _get_requests(prefetch):
        request.cancel()


def _release_batches(queue: deque[_PendingBatch], owner_pid: int) -> None:
    """Cancel and remove all batches of `queue`. A forked child does nothing, since it may have inherited held locks."""
    while queue and os.getpid() == owner_pid:
        queue.pop().release_resources()
