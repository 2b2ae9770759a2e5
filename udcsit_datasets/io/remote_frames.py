"""Frames in remote shards, of which only the blocks that a window overlaps are fetched.

A block is verified against its checksum before it is cached or used. Plain shards from before 0.2.0 have none.
"""

import asyncio
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, groupby
from typing import Any
from weakref import ref

import numpy as np
import pyarrow as pa

from ..errors import UdcsitError
from ..format.manifest import Shard, Split
from .bands import BandLayout, compute_band_checksum
from .block_cache import BlockCache, CacheEntry, Chunks, RunContents
from .compression import CompactLayout, compute_block_table_bytes
from .remote import RemoteStore, run_coroutine, submit_coroutine
from .shard_index import CorruptShardError, ShardIndex
from .shards import create_corrupt_shard_error

_MAX_FETCH_ATTEMPTS = 3
"""Bytes that are still corrupt after this many requests are corrupt on the server."""

type _LoadTask = asyncio.Task[RunContents]
"""Its result has one object per run and not per block, since the garbage collector traverses each of them."""


class _RemoteBandLayout(BandLayout):
    """The bands of one frame. `checksums` is None if the shard has none, because an earlier version wrote it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, checksums: np.ndarray | None) -> None:
        super().__init__(shape, dtype)
        if checksums is not None and len(checksums) != len(self.starts):
            raise CorruptShardError(f"a frame has {len(checksums)} checksums for {len(self.starts)} bands")
        self._checksums = checksums

    def verify_chunks(self, block_indices: Sequence[int], chunks: Sequence[memoryview]) -> None:
        if self._checksums is None:
            return
        for index, chunk, checksum in zip(block_indices, chunks, self._checksums[block_indices].tolist(), strict=True):
            if compute_band_checksum(chunk) != checksum:
                raise CorruptShardError(f"a frame does not match the checksum of band {index}")


class _RemoteCompactLayout(CompactLayout):
    def _create_corruption_error(self, cause: str) -> Exception:
        return CorruptShardError(f"a compact frame {cause}")


@dataclass(slots=True)
class _FrameLocation:
    """The offset of a frame in its shard, and its blocks."""

    offset: int
    layout: _RemoteBandLayout | CompactLayout
    entry: CacheEntry
    index: ShardIndex
    """The index that located the frame."""
    loads: Sequence[tuple[ref[_LoadTask], tuple[int, ...]]] = ()
    """Each task that is in progress or that a prefetch still refers to, with the indices of its blocks.

    The event loop replaces it without modifying it, so any thread may read it.
    """

    def add_task(self, task: _LoadTask, runs: list[range]) -> None:
        live_loads = [(get_task, indices) for get_task, indices in self.loads if get_task() is not None]
        self.loads = (*live_loads, (ref(task), tuple(chain.from_iterable(runs))))

    def find_tasks(self, block_indices: set[int]) -> tuple[list[_LoadTask], set[int]]:
        """Return the tasks that load any of `block_indices` and have not failed, and the indices that have no task."""
        tasks = []
        for get_task, task_indices in self.loads:
            task = get_task()
            if task is not None and not block_indices.isdisjoint(task_indices) and not _has_failed(task):
                tasks.append(task)
                block_indices = block_indices.difference(task_indices)
        return tasks, block_indices


@dataclass(frozen=True)
class _ColumnFormat:
    """The properties that all frames of a pixel column of one split have in common."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    is_compact: bool

    @classmethod
    def from_split(cls, name: str, split: Split) -> "_ColumnFormat":
        is_mask = name == "mask"
        shape = split.shape[1:] if is_mask else split.shape
        dtype = np.dtype(np.uint8 if is_mask else split.dtype)
        return cls(name, shape, dtype, is_compact=split.compact and not is_mask)


class RemoteShard:
    """A remote shard, with the index that this process has read so far."""

    def __init__(self, store: RemoteStore, shard: Shard, cache: BlockCache, pixel_hashes: Sequence[str]) -> None:
        self.store = store
        self.shard = shard
        self.cache = cache
        self._pixel_hashes = pixel_hashes
        self._indices_by_pid: dict[int, ShardIndex] = {}
        """A forked child needs its own index, since the locks and tasks of its parent's belong to another loop."""

    def get_index(self) -> ShardIndex:
        """Return this process's index."""
        pid = os.getpid()
        if pid not in self._indices_by_pid:
            self._indices_by_pid.setdefault(pid, ShardIndex(self.store, self.shard, self.cache, self._pixel_hashes))
        return self._indices_by_pid[pid]

    def discard_index(self, index: ShardIndex) -> None:
        """Replace `index`, which may be corrupt, with one that fetches the headers again."""
        if index is self.get_index():
            new_index = ShardIndex(self.store, self.shard, self.cache, self._pixel_hashes, reads_cache=False)
            self._indices_by_pid[os.getpid()] = new_index

    def create_corruption_error(self, cause: object) -> UdcsitError:
        """Create the error that names this shard as corrupt."""
        return create_corrupt_shard_error(self.store.describe_file(self.shard.path), cause)


class RemoteFrame:
    """A frame or mask in a remote shard. `frame[..., rows, columns]` returns a window, and `np.asarray` all of it."""

    def __init__(self, shard: RemoteShard, row: int, column: _ColumnFormat) -> None:
        self.shape = column.shape
        self.dtype = column.dtype
        self._shard = shard
        self._row = row
        self._column_name = column.name
        self._is_compact = column.is_compact
        self._location: _FrameLocation | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.ascontiguousarray(self[..., :, :], dtype)

    def __getitem__(self, key: tuple[Any, slice, slice]) -> np.ndarray:
        rows, columns = self._resolve_slices(key[1], key[2])
        location = self._get_current_location()
        chunks = self._collect_chunks(location, rows, columns) if location else None
        while chunks is None or location is None:
            location, _tasks = run_coroutine(self._fetch_window(rows, columns))  # `_tasks` keeps the results alive.
            chunks = self._collect_chunks(location, rows, columns)
        try:
            return location.layout.decode_window(rows, columns, chunks)
        except CorruptShardError as error:
            raise self._shard.create_corruption_error(error) from None

    def prefetch_window(self, rows: slice, columns: slice) -> Future[Any] | None:
        """Start fetching a window's blocks. Return None if all are cached.

        The blocks stay in memory for as long as the returned future is referenced.
        """
        row_range, column_range = self._resolve_slices(rows, columns)
        if location := self._get_current_location():
            runs = location.layout.list_block_runs(row_range, column_range)
            if self._shard.cache.prefetch_blocks(location.entry, runs):
                return None
        return submit_coroutine(self._fetch_window(row_range, column_range))

    def _resolve_slices(self, rows: slice, columns: slice) -> tuple[range, range]:
        return range(self.shape[-2])[rows], range(self.shape[-1])[columns]

    def _get_current_location(self) -> _FrameLocation | None:
        """Return the frame's location, unless it is unknown or its index has been replaced."""
        location = self._location
        return location if location and location.index is self._shard.get_index() else None

    def _collect_chunks(self, location: _FrameLocation, rows: range, columns: range) -> list[memoryview] | None:
        """Return a window's chunks from completed requests and from the cache, or None if any is missing."""
        runs = location.layout.list_block_runs(rows, columns)
        block_indices = list(chain.from_iterable(runs))
        chunks: Chunks = {}
        tasks, _ = location.find_tasks(set(block_indices))
        for task in tasks:
            if task.done() and not _has_failed(task):
                for run, content in task.result().items():
                    chunks |= location.entry.split_span(run, content)
        if incomplete_runs := [run for run in runs if not all(map(chunks.__contains__, run))]:
            chunks |= self._shard.cache.read_blocks(location.entry, incomplete_runs)
        try:
            return [chunks[index] for index in block_indices]
        except KeyError:
            return None

    async def _fetch_window(self, rows: range, columns: range) -> tuple[_FrameLocation, list[_LoadTask]]:
        """Load a window's blocks into completed tasks. After corrupt bytes, fetch the shard's index again too."""
        for _ in range(_MAX_FETCH_ATTEMPTS):
            index = self._shard.get_index()
            try:
                location = self._get_current_location() or await self._locate_frame(index)
                runs = location.layout.list_block_runs(rows, columns)
                tasks = self._start_tasks(location, runs)
                await asyncio.wait(tasks)  # Unlike `gather`, it does not cancel tasks that other windows need.
                if errors := [error for task in tasks if (error := task.exception())]:
                    raise errors[0]
                return location, tasks
            except CorruptShardError as error:
                cause = str(error)
                self._shard.discard_index(index)
        raise self._shard.create_corruption_error(cause)

    async def _locate_frame(self, index: ShardIndex) -> _FrameLocation:
        layout: _RemoteBandLayout | CompactLayout
        if not self._is_compact:
            frame_bytes = math.prod(self.shape) * self.dtype.itemsize
            offset, checksums = await index.locate_plain_frame(self._column_name, self._row, frame_bytes)
            layout = _RemoteBandLayout(self.shape, self.dtype, checksums)
        else:
            table_bytes = compute_block_table_bytes(self.shape)
            content, block_table = await index.locate_compact_frame(self._column_name, self._row, table_bytes)
            layout = _RemoteCompactLayout(self.shape, self.dtype.name, np.frombuffer(block_table, np.uint8))
            offset = content.start
            if max(layout.starts.max(), layout.stops.max()) > len(content):
                raise CorruptShardError("a compact frame has a block that is out of bounds")
        if self._location is None or self._location.index is not index:  # Another window may have located it.
            key = f"{self._shard.shard.sha256}-{self._column_name}-{self._row}"
            self._location = _FrameLocation(offset, layout, CacheEntry(key, layout.starts, layout.stops), index)
        return self._location

    def _start_tasks(self, location: _FrameLocation, runs: list[range]) -> list[_LoadTask]:
        """Return the tasks that load the blocks of `runs`. Start one for all blocks that have none."""
        tasks, unassigned_indices = location.find_tasks(set(chain.from_iterable(runs)))
        if unassigned_indices:
            unassigned_runs = _select_blocks(runs, unassigned_indices) if tasks else runs
            new_task = asyncio.create_task(self._load_runs(location, unassigned_runs))
            new_task.add_done_callback(_has_failed)  # Otherwise asyncio logs the error of an abandoned window.
            location.add_task(new_task, unassigned_runs)
            tasks.append(new_task)
        return tasks

    async def _load_runs(self, location: _FrameLocation, runs: list[range]) -> RunContents:
        """Return the blocks of `runs`. Fetch each run from the first to the last of its blocks that is not cached."""
        shard = self._shard
        entry = location.entry
        cached_chunks = shard.cache.read_blocks(entry, runs)
        cached_contents = {range(index, index + 1): chunk for index, chunk in cached_chunks.items()}
        missing_runs = []
        for run in runs:
            if missing_indices := [index for index in run if index not in cached_chunks]:
                missing_runs.append(range(missing_indices[0], missing_indices[-1] + 1))
        if not missing_runs:
            return cached_contents
        offset = location.offset
        spans = [(offset + start, offset + stop) for start, stop in map(entry.get_span, missing_runs)]
        fetched_spans = await shard.store.fetch_ranges(shard.shard.path, shard.shard.size, spans)
        contents = dict(zip(missing_runs, fetched_spans, strict=True))
        chunks: Chunks = {}
        for run, content in contents.items():
            chunks |= entry.split_span(run, content)
        location.layout.verify_chunks(list(chunks), list(chunks.values()))
        shard.cache.write_blocks(entry, contents)
        return {**cached_contents, **contents}


def open_remote_frames(
    store: RemoteStore, split: Split, annotations: pa.Table, cache: BlockCache
) -> dict[str, list[RemoteFrame]]:
    """Return the frames of a split by pixel column, without any request. `annotations` has its other columns."""
    pixel_hashes = annotations["pixel_hash"].to_pylist()
    locations: list[tuple[RemoteShard, int]] = []
    for shard in split.shards:
        first_row = len(locations)
        remote_shard = RemoteShard(store, shard, cache, pixel_hashes[first_row : first_row + shard.rows])
        locations += [(remote_shard, row) for row in range(shard.rows)]
    is_stored = {"mask": split.has_mask, "lq": True, "gt": split.has_gt}
    frames = {}
    for name in filter(is_stored.get, is_stored):
        column = _ColumnFormat.from_split(name, split)
        frames[name] = [RemoteFrame(shard, row, column) for shard, row in locations]
    return frames


def _select_blocks(runs: list[range], block_indices: set[int]) -> list[range]:
    """Return the parts of `runs` that consist of `block_indices`."""
    selected_runs = []
    for run in runs:
        for is_selected, group in groupby(run, block_indices.__contains__):
            if is_selected:
                indices = list(group)
                selected_runs.append(range(indices[0], indices[-1] + 1))
    return selected_runs


def _has_failed(task: _LoadTask) -> bool:
    return task.done() and (task.cancelled() or task.exception() is not None)
