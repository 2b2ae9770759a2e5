"""Reading of a list of patches directly into one batch, in stages that `ReadAhead` can run on different threads."""

import math
import os
import random
import resource
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import cloudpickle
import numpy as np
import torch

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.schema import MAP_COLUMNS, validate_map_columns
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.resources import count_usable_cores, prefetch_array

from ..sampling.coverage import ADDED_COVERAGE_KEY
from ..sampling.patch import Patch
from ..symmetry import IDENTITY
from ..tensors import get_frame_type, get_tensor_types
from ..transforms import marked
from .device import Device, DeviceTransfer, resolve_device
from .flips import SymmetrySampler, read_patches
from .metadata import collect_metadata, load_column, read_maps
from .transport import Batch, BatchLayout

type Transform = Callable[[dict[str, Any]], dict[str, Any]]

_FLOAT32 = np.dtype(np.float32)
_MAX_BACKGROUND_THREADS = 3
MIN_PATCH_VALUES_FOR_THREADS = 100_000
_VALUES_PER_CHUNK = 2**18
"""Small patches are normalized together, in chunks that fit in the CPU cache."""
_CACHED_BATCHES_TO_STOP_PREFETCH = 3

type LoadedBatch = Batch | list[dict[str, np.ndarray]]
"""The result of `load_batch`: a complete batch, or the samples that the transform has yet to be applied to."""

get_core_count = cache(count_usable_cores)


class BatchReader:
    """A reader of batches, with the `transform`, `raw`, `maps`, `columns` and `device` options of `patch_loader`.

    Its methods take parallel sequences: `patches[i]` is located in `sources[i]`. A batch passes through
    `prefetch_patches` and `load_batch`, which any thread may call, and then `finish_batch`.
    """

    def __init__(
        self,
        transform: Transform | None,
        raw: bool,
        maps: bool = False,
        columns: Sequence[str] = (),
        device: Device = None,
    ) -> None:
        if isinstance(transform, type):
            raise UdcsitError(f"transform must be an instance, such as {transform.__name__}(), and not its class")
        if transform is not None and not callable(transform):
            raise UdcsitError(
                f"transform must be callable; got type {type(transform).__name__}. Combine several with v2.Compose"
            )
        self._transform = transform
        self._symmetry_sampler = SymmetrySampler.from_transform(transform)
        self._map_names = MAP_COLUMNS if maps else ()
        self._metadata_columns = [columns] if isinstance(columns, str) else list(columns)
        self._cached_batch_count = 0
        """The number of consecutive batches that caused no disk reads."""
        self._io_counters = (0, 0)
        # A transform other than flips needs values in 0..1, so they cannot be normalized on the device.
        normalizes_on_device = device is not None and not raw and self._symmetry_sampler is not None
        self._raw = raw or normalizes_on_device
        self.transfer = None
        if device is not None:
            self.transfer = DeviceTransfer(resolve_device(device), normalizes_on_device, self._metadata_columns)

    def __getstate__(self) -> bytes:
        # Unlike pickle, cloudpickle can send a lambda or a notebook's class to a worker that is not forked.
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    def validate_columns(self, pairs: PairTable) -> None:
        """Raise UdcsitError if `pairs` lacks a requested map or column. This also caches the columns."""
        validate_map_columns(pairs.column_names, self._map_names)
        for name in self._metadata_columns:
            load_column(pairs, name)

    def read_batch(
        self, sources: Sequence[PairTable], patches: Sequence[Patch], use_shared_memory: bool
    ) -> dict[str, Any]:
        """Run all stages for one batch. With `use_shared_memory`, a DataLoader worker allocates it in shared memory."""
        requests = self.prefetch_patches(sources, patches) if self.is_prefetch_useful(sources[0]) else []
        try:
            for request in requests:
                request.result()
        finally:
            for request in requests:
                request.cancel()
        loaded_batch = self.load_batch(sources, patches, use_shared_memory, use_threads=True)
        return self.finish_batch(sources, patches, loaded_batch, use_shared_memory)

    def is_prefetch_useful(self, pairs: PairTable) -> bool:
        """Return False if recent batches were in the page cache, since prefetching then only takes time."""
        return pairs.is_remote or self._cached_batch_count < _CACHED_BATCHES_TO_STOP_PREFETCH

    def prefetch_patches(self, sources: Sequence[PairTable], patches: Sequence[Patch]) -> list[Future[Any]]:
        """Issue the reads for all frames and maps of a batch, without waiting for the data.

        Returns:
            The remote requests. Each keeps its blocks in memory for as long as it is referenced.
        """
        pixel_columns = _list_pixel_columns(sources[0])
        requests = []
        for pairs, patch in zip(sources, patches, strict=True):
            symmetry = self._symmetry_sampler.sample_symmetry(patch) if self._symmetry_sampler else IDENTITY
            margin = 0 if symmetry == IDENTITY else 1
            requests += [pairs.prefetch_window(name, *patch[:5], margin) for name in pixel_columns]
            if not pairs.is_remote:  # A remote dataset's maps were read when their download was verified.
                for map_cells in pairs.get_maps(patch.row):
                    if map_cells is not None:
                        prefetch_array(map_cells)
        return [request for request in requests if request is not None]

    def load_batch(
        self, sources: Sequence[PairTable], patches: Sequence[Patch], use_shared_memory: bool, use_threads: bool
    ) -> LoadedBatch:
        """Do all the work for a batch that does not involve the user's transform or the device.

        With `use_threads`, large patches are distributed among as many threads as torch may use.
        """
        pixel_columns = _list_pixel_columns(sources[0])
        if self._symmetry_sampler is None:
            return list(map(partial(self._read_sample, pixel_columns), sources, patches))
        return self._read_with_symmetries(pixel_columns, sources, patches, use_shared_memory, use_threads)

    def finish_batch(
        self, sources: Sequence[PairTable], patches: Sequence[Patch], loaded_batch: LoadedBatch, use_shared_memory: bool
    ) -> dict[str, Any]:
        """Apply the transform and move the batch to the device. Both use state of the calling thread."""
        if isinstance(loaded_batch, list):
            loaded_batch = self._transform_samples(sources, patches, loaded_batch, use_shared_memory)
        io_counters = _get_io_counters()
        self._cached_batch_count = self._cached_batch_count + 1 if io_counters == self._io_counters else 0
        self._io_counters = io_counters
        batch = loaded_batch.to_loader_output()
        return batch if self.transfer is None else self.transfer.deliver_batch(batch)

    def _allocate_batch(
        self, layout: BatchLayout, sources: Sequence[PairTable], patches: Sequence[Patch], use_shared_memory: bool
    ) -> Batch:
        cells = (pairs.encodings[patch.row].bayer_cell for pairs, patch in zip(sources, patches, strict=True))
        allocate_tensor = self.transfer.get_pinned_allocator() if self.transfer else None
        return Batch(layout, get_tensor_types(get_frame_type(cells)), use_shared_memory, allocate_tensor)

    def _read_with_symmetries(
        self,
        pixel_columns: list[str],
        sources: Sequence[PairTable],
        patches: Sequence[Patch],
        use_shared_memory: bool,
        use_threads: bool,
    ) -> Batch:
        """Read directly into the batch's memory. The transform, if any, only flips and transposes."""
        sizes = {(patch.height, patch.width) for patch in patches}
        if len(sizes) > 1:
            raise UdcsitError(f"one batch cannot contain frames of the sizes {sorted(sizes)}; use batch_size=1")
        assert self._symmetry_sampler is not None
        symmetries = list(map(self._symmetry_sampler.sample_symmetry, patches))
        patch_count = len(patches)
        channel_count = sources[0].shapes[patches[0].row][0]
        height, width = sizes.pop()
        raw_dtype = sources[0].dtype
        frame_columns = [name for name in pixel_columns if name != "mask"]
        has_mask = "mask" in pixel_columns

        layout: BatchLayout = {}
        for name in frame_columns:
            layout[name] = (patch_count, channel_count, height, width), raw_dtype if self._raw else _FLOAT32
        if has_mask:
            layout["mask"] = (patch_count, height, width), np.dtype(np.uint8)
        for name in self._map_names:
            layout[name] = (patch_count, 1, height, width), _FLOAT32
        batch = self._allocate_batch(layout, sources, patches, use_shared_memory)

        values_per_patch = channel_count * height * width
        patches_per_chunk = max(1, _VALUES_PER_CHUNK // values_per_patch)

        def read_chunk(chunk_index: int) -> None:
            chunk = slice(chunk_index * patches_per_chunk, (chunk_index + 1) * patches_per_chunk)
            chunk_sources = sources[chunk]
            chunk_patches = patches[chunk]
            encodings = [pairs.encodings[patch.row] for pairs, patch in zip(chunk_sources, chunk_patches, strict=True)]
            for name in frame_columns:
                out = batch.arrays[name][chunk]
                raw_values = out if self._raw else np.empty(out.shape, raw_dtype)
                read_patches(name, chunk_sources, chunk_patches, symmetries[chunk], raw_values)
                if not self._raw:
                    _normalize_patches(encodings, raw_values, out)
            if not has_mask and not self._map_names:
                return
            for index in range(patch_count)[chunk]:
                pairs = sources[index]
                patch = patches[index]
                symmetry = symmetries[index]
                if has_mask:
                    batch.arrays["mask"][index] = symmetry.apply(pairs.read_window("mask", *patch[:5]))
                if self._map_names:
                    read_maps(pairs, patch, symmetry, [batch.arrays[name][index, 0] for name in self._map_names])

        chunk_count = math.ceil(patch_count / patches_per_chunk)
        use_threads = use_threads and values_per_patch >= MIN_PATCH_VALUES_FOR_THREADS
        with _run_concurrently(read_chunk, chunk_count, use_threads):
            batch |= collect_metadata(sources, patches, self._metadata_columns, self._raw)
        return batch

    def _transform_samples(
        self,
        sources: Sequence[PairTable],
        patches: Sequence[Patch],
        inputs: list[dict[str, np.ndarray]],
        use_shared_memory: bool,
    ) -> Batch:
        """Transform each sample separately, and stack the results."""
        with _preserve_random_state():
            samples = list(map(self._transform_sample, sources, patches, inputs))
        added_coverage = [sample.pop(ADDED_COVERAGE_KEY, None) for sample in samples]
        arrays_by_name = {name: [sample[name] for sample in samples] for name in samples[0]}
        layout: BatchLayout = {}
        for name, arrays in arrays_by_name.items():
            shapes = {array.shape for array in arrays}
            if len(shapes) > 1:
                raise UdcsitError(
                    f"transform returned {name!r} with the shapes {sorted(shapes)} in one batch; use batch_size=1"
                )
            dtype = arrays[0].dtype
            if self._raw:
                # Noise or a gain can produce values that the stored dtype cannot represent.
                raw_dtype = sources[0].dtype if name in ("lq", "gt") else dtype
                dtype = raw_dtype if _is_lossless_cast(arrays, raw_dtype) else _FLOAT32
            layout[name] = (len(arrays), *arrays[0].shape), dtype
        batch = self._allocate_batch(layout, sources, patches, use_shared_memory)
        for name, out in batch.arrays.items():
            np.stack(arrays_by_name[name], out=out, casting="unsafe")
        batch |= collect_metadata(sources, patches, self._metadata_columns, self._raw, added_coverage)
        return batch

    def _read_sample(self, pixel_columns: list[str], pairs: PairTable, patch: Patch) -> dict[str, np.ndarray]:
        """Read one patch as the input of the transform."""
        encoding = pairs.encodings[patch.row]
        arrays = {}
        for name in pixel_columns:
            window = pairs.read_window(name, *patch[:5])
            if name == "mask":
                arrays[name] = window.copy()
            elif self._raw:
                arrays[name] = window.astype(np.float32)
            else:
                arrays[name] = encoding.normalize(window)
        if self._map_names:
            maps = np.empty((len(MAP_COLUMNS), 1, patch.height, patch.width), _FLOAT32)
            read_maps(pairs, patch, IDENTITY, list(maps[:, 0]))
            arrays.update(zip(MAP_COLUMNS, maps, strict=True))
        return arrays

    def _transform_sample(self, pairs: PairTable, patch: Patch, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Apply the transform, with the global random generators seeded by `patch.seed`."""
        assert self._transform is not None
        torch.default_generator.manual_seed(patch.seed)
        random.seed(patch.seed)
        np.random.seed(patch.seed)  # noqa: NPY002
        try:
            sample = self._transform(marked(arrays, pairs.encodings[patch.row].bayer_cell))
        except StopIteration as error:  # A DataLoader would treat it as the end of the epoch.
            raise RuntimeError("the transform raised StopIteration") from error
        except TypeError as error:
            error.add_note("`transform` receives one dict of frames, which torchvision.transforms.v2 supports.")
            raise
        if not isinstance(sample, dict) or sample.keys() - {ADDED_COVERAGE_KEY} != set(arrays):
            actual = f"the keys {list(sample)}" if isinstance(sample, dict) else f"type {type(sample).__name__}"
            raise UdcsitError(f"transform must return a dict with the keys {list(arrays)}; got {actual}")
        return {name: np.asarray(sample[name]) for name in (*arrays, *sample.keys() & {ADDED_COVERAGE_KEY})}


def _list_pixel_columns(pairs: PairTable) -> list[str]:
    return [name for name in ("lq", "gt", "mask") if pairs.has_column(name)]


def _normalize_patches(encodings: list[Encoding], raw_values: np.ndarray, out: np.ndarray) -> None:
    """Normalize (N, C, H, W) `raw_values` into `out`, in one operation if all patches have the same encoding."""
    is_unsigned = raw_values.dtype.kind == "u"
    has_one_encoding = all(encoding is encodings[0] for encoding in encodings)
    groups = [(encodings[0], raw_values, out)] if has_one_encoding else zip(encodings, raw_values, out, strict=True)
    for encoding, group_values, group_out in groups:
        is_in_range = encoding.is_full_range and is_unsigned
        encoding.normalize(group_values, out=group_out, clip=not is_in_range)


def _is_lossless_cast(arrays: list[np.ndarray], dtype: np.dtype) -> bool:
    with np.errstate(invalid="ignore"):
        return all(np.array_equal(array.astype(dtype), array) for array in arrays)


def _get_io_counters() -> tuple[int, int]:
    """Return this process's counts of major page faults and block reads."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt, usage.ru_inblock


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restore the global random generators on exit, so that transforms do not affect the training loop's sequence."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@cache
def _get_thread_pool(pid: int) -> ThreadPoolExecutor:
    """Return the thread pool of process `pid`. A forked child needs its own, since it inherits no threads."""
    return ThreadPoolExecutor(_MAX_BACKGROUND_THREADS)


@contextmanager
def _run_concurrently(task: Callable[[int], None], task_count: int, use_threads: bool) -> Iterator[None]:
    """Call `task` on each index below `task_count`, concurrently with the `with` block.

    Background threads start on entry. After the block, the calling thread also runs tasks until all are complete.
    """
    indices = iter(range(task_count))

    def run_remaining_tasks() -> None:
        for index in indices:
            task(index)

    thread_count = 0
    if use_threads:
        thread_count = min(torch.get_num_threads() - 1, get_core_count() - 1, _MAX_BACKGROUND_THREADS)
    futures = [_get_thread_pool(os.getpid()).submit(run_remaining_tasks) for _ in range(thread_count)]
    try:
        yield
        run_remaining_tasks()
    finally:
        wait(futures)
    for future in futures:
        future.result()
