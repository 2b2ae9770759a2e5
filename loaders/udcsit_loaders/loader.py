"""`patch_loader`, which combines a dataset, a sampler and a DataLoader."""

import inspect
import multiprocessing
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from torch.utils.data import DataLoader

from udcsit_datasets.errors import UdcsitError, validate_integer
from udcsit_datasets.io.revisions import StorageOptions

from .batching.dataset import PatchDataset
from .batching.device import Device
from .batching.reader import BatchReader, Transform
from .batching.streaming import STREAM_PATCHES_PER_FRAME, StreamPatchDataset, StreamSampler
from .integrations.lightning import find_lightning_progress
from .pairs import Data, MixedPairs, RemoteOptions, is_stream, open_pairs_or_stream
from .sampling.batch_sampler import replace_batch_sampler
from .sampling.order import Focus, SamplingConfig, Size
from .sampling.samplers import EpochSampler, GridPatchSampler, RandomPatchSampler
from .sampling.selection import Balance, Where

if TYPE_CHECKING:
    import datasets

_WORKER_OPTIONS = ("num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context", "timeout")
_SIZE_SYNONYM_PREFIXES = ("patch", "crop", "gt_", "im", "tile")
"""The prefixes of other libraries' names for `size`, such as `patch_size` and `gt_size`."""
_TRANSFORM_SYNONYM_PARTS = ("flip", "rot", "aug")
"""Parts of other libraries' names for what `transform` does, such as `use_hflip`."""


class PatchLoader(DataLoader[Any]):
    """The DataLoader that `patch_loader` returns.

    Attributes:
        sampler: The sampler, whose `set_epoch` sets the epoch of the next iteration, and can change the size, the focus
            and the batch size.
    """

    sampler: EpochSampler

    @property
    def batch_size(self) -> int | None:
        """The batch size of the next iteration."""
        return getattr(self.sampler, "batch_size", None) or vars(self)["batch_size"]

    @batch_size.setter
    def batch_size(self, batch_size: int | None) -> None:
        vars(self)["batch_size"] = batch_size

    def __iter__(self) -> Any:
        batches = _LazyIterator(super().__iter__, self.__len__) if self.num_workers else super().__iter__()
        progress = find_lightning_progress()
        if progress is not None and progress.completed_batches:
            # Lightning resumes within an epoch by shortening it, which would repeat its first batches.
            return islice(batches, progress.completed_batches, None)
        return batches


class _LazyIterator(Iterator[Any]):
    """An iterator that starts the workers at the first `next`, since Lightning calls `set_epoch` after `iter`."""

    def __init__(self, create_iterator: Callable[[], Iterator[Any]], get_length: Callable[[], int]) -> None:
        self._get_iterator = cache(create_iterator)
        self._get_length = get_length

    def __len__(self) -> int:
        return self._get_length()

    def __next__(self) -> Any:
        return next(self._get_iterator())


def patch_loader(
    ds: "Data | datasets.IterableDataset | Mapping[str, Data]",
    *,
    split: str | None = None,
    revision: str | None = None,
    size: Size | None = 256,
    batch_size: int = 16,
    num_samples: int | None = None,
    where: Where = None,
    balance: Balance = None,
    focus: Focus = None,
    uniform_share: float = 0.0,
    patches_per_frame: int | None = None,
    stride: int | None = None,
    transform: Transform | None = None,
    raw: bool = False,
    maps: bool = False,
    columns: Sequence[str] = (),
    device: Device = None,
    streaming: bool | None = None,
    storage_options: StorageOptions = None,
    cache_dir: str | Path | None = None,
    max_cache_bytes: int | None = None,
    seed: int = 0,
    num_replicas: int | None = None,
    rank: int | None = None,
    loader_class: type[DataLoader[Any]] = PatchLoader,
    **dataloader_options: Any,
) -> PatchLoader:
    """Create a DataLoader of random patches. Every iteration over it starts a new epoch.

    Threads read the next batches while the training step runs, so workers are usually not needed.

    A batch is a dict. It has the input `lq` and the clean `gt` as (N, C, H, W) float32 in 0..1, and each patch's `id`,
    `top` and `left`. It also has the six labels as label indices, the `focus` that each patch was sampled for, and the
    fraction of each patch that each map covers: `flare_cover`, `glare_cover`, `shimmer_cover`, `streak_cover` and
    `saturated_cover`. torchvision's v2 transforms apply to a batch's frames and maps together.

    Args:
        ds: A split from `load_dataset`, or a directory, URL or Hub repo, which is read without importing
            `datasets`. A dict of several by name mixes them, and adds the key `source` to the batch.
        split: The split of a directory or repo, such as "validation" or "train[:10%]". The default is "train".
        revision: The tag of a directory or repo.
        size: The side length of a patch, or (height, width). None yields each full frame once, in order, for
            validation.
        batch_size: The number of patches per batch on each rank.
        num_samples: The number of patches per epoch over all ranks. The default is the number of selected pairs times
            `patches_per_frame`.
        where: A filter on any columns, as in `{"streak": True, "time_of_day": ["day", "night"]}`. Each entry is a
            value, a collection of values, or a predicate.
        balance: A column, or a list of columns, whose values are sampled equally often. It may also be weights by
            value, as in `{"streak": {True: 3, False: 1}}`, or one weight for each pair of `ds`.
        focus: The flare type that patches must contain: "glare", "shimmer", "streak", or "flare" for any. Weights, as
            in `{"streak": 3, "glare": 4, "uniform": 3}`, sample a mixture.
        uniform_share: If `focus` is one flare type, the fraction of patches that are still sampled uniformly.
        patches_per_frame: The number of consecutive patches from one horizontal band of a frame. A larger value
            reduces reads on slow disks. The default is 1, or 8 for a stream.
        stride: If set, the loader yields a grid of patches with this stride, in order, instead of random patches.
        transform: A function that takes and returns `{"lq": ..., "gt": ...}`, as torchvision's v2 transforms do.
        raw: Whether to keep the raw values, for `transforms.normalize` on the GPU.
        maps: Whether to add `flare_map`, `glare_map`, `shimmer_map`, `streak_map` and `saturated_map`, as
            (N, 1, H, W) in 0..1. Geometric transforms apply to them together with the frames.
        columns: Additional columns for the batch, such as `["confidence"]`.
        device: The device of every tensor in a batch, such as "cuda". Raw values are copied on a side stream, and
            normalized there.
        streaming: Whether remote frames are read by byte ranges, instead of being downloaded first. The default is
            True for a URL, and False for the Hub.
        storage_options: The arguments of the URL's fsspec file system, such as its credentials and endpoint.
        cache_dir: The directory for remote data. The default is in the Hugging Face cache.
        max_cache_bytes: The maximum size of the cache of byte ranges, or 0 for none. The default is 32 GB, or half of
            the available disk space if that is less.
        seed: With the epoch, it determines every patch and its augmentation. torch's seed and `generator` do not.
        num_replicas: The number of ranks that an epoch is partitioned among. The default is the launcher's world size.
        rank: The rank of this process. The default is the launcher's.
        loader_class: The DataLoader class to instantiate, such as torchdata's `StatefulDataLoader`.
        **dataloader_options: Arguments for the DataLoader, such as `num_workers` and `pin_memory`. On Linux, workers
            are forked unless `multiprocessing_context` or a global start method of "spawn" is set.

    Returns:
        The loader. Under torchrun, Accelerate or Lightning, it yields each rank's own partition.

    Raises:
        UdcsitError: If an argument is not valid, or no patch can be sampled.

    Example:
        >>> batch = next(iter(patch_loader("udcsit", size=128, batch_size=4, focus="flare")))
        >>> batch["lq"].shape
        torch.Size([4, 4, 128, 128])
    """
    _validate_option_names(dataloader_options, loader_class)
    batch_size = validate_integer("batch_size", batch_size, 1)
    seed = validate_integer("seed", seed, 0)
    is_random = size is not None and stride is None
    if not is_random:
        _validate_sequential_options(
            num_samples=num_samples, balance=balance, focus=focus, patches_per_frame=patches_per_frame
        )
    shuffle = dataloader_options.pop("shuffle", None)
    if shuffle not in (None, is_random):
        raise UdcsitError(
            f"shuffle={shuffle!r} is not valid; omit it. Patches are random unless `size` is None or `stride` is set"
        )
    remote_options = RemoteOptions(streaming, storage_options, cache_dir, max_cache_bytes)
    ds = open_pairs_or_stream(ds, split, revision, "train", remote_options)
    if patches_per_frame is None:
        patches_per_frame = STREAM_PATCHES_PER_FRAME if is_stream(ds) else 1
    config = SamplingConfig(where, balance, focus, uniform_share, patches_per_frame, seed)

    dataset: PatchDataset | StreamPatchDataset
    sampler: EpochSampler
    if is_stream(ds):
        dataset = StreamPatchDataset(ds, BatchReader(transform, raw, maps, columns, device))
        sampler = StreamSampler(ds, size, stride, config, num_samples, num_replicas, rank)
        # A stream's frames arrive in this process, and sending them to a worker would cost more than it saves.
        dataloader_options = {name: value for name, value in dataloader_options.items() if name not in _WORKER_OPTIONS}
    else:
        dataset = PatchDataset(ds, transform=transform, raw=raw, maps=maps, columns=columns, device=device)
        if size is None and transform is None:
            _validate_full_frame_batch_size(dataset, batch_size)
        if size is None or stride is not None:
            sampler = GridPatchSampler(
                dataset, size, stride=stride, where=where, seed=seed, num_replicas=num_replicas, rank=rank
            )
        else:
            sampler = RandomPatchSampler(
                dataset, size, num_samples=num_samples, num_replicas=num_replicas, rank=rank, **vars(config)
            )

    if dataloader_options.get("num_workers") and dataloader_options.get("multiprocessing_context") is None:
        dataloader_options["multiprocessing_context"] = _choose_start_method()
    if device is not None:
        dataloader_options.pop("pin_memory", None)  # The transfer pins the memory itself.
    dataloader_options.setdefault("collate_fn", PatchDataset.collate)
    loader = loader_class(dataset, batch_size=batch_size, sampler=sampler, **dataloader_options)
    replace_batch_sampler(loader)
    return cast(PatchLoader, loader)


def _choose_start_method() -> str | None:
    """Return "fork" where it is usable, or None for Python's default.

    The default, forkserver, runs the main script again and imports torch in every worker, in every epoch. Any library
    can set it as the global method merely by using it, so only "spawn" indicates a choice by the user.
    """
    is_spawn_requested = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not is_spawn_requested else None


def _validate_option_names(names: Collection[str], loader_class: type[DataLoader[Any]]) -> None:
    """Raise UdcsitError for a keyword that `loader_class` does not accept, and suggest a valid one."""
    if sampler_names := [name for name in names if name in ("sampler", "batch_sampler")]:
        raise UdcsitError(
            f"patch_loader takes no {sampler_names[0]}, because its own samples patches and partitions them among "
            "the ranks; use `where` and `balance`, or a DataLoader of a PatchDataset"
        )
    parameters = inspect.signature(loader_class.__init__).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return
    for name in names:
        if name not in parameters:
            valid_names = [*inspect.signature(patch_loader).parameters, *parameters]
            matches = get_close_matches(name, valid_names, n=1)
            if name.startswith(_SIZE_SYNONYM_PREFIXES) and "frame" not in name:
                matches = ["size"]
            elif any(part in name for part in _TRANSFORM_SYNONYM_PARTS):
                matches = ["transform"]
            suggestion = f"; did you mean {matches[0]!r}?" if matches else ""
            raise UdcsitError(f"patch_loader has no argument {name!r}{suggestion}")


def _validate_sequential_options(**random_sampling_options: object) -> None:
    """Raise UdcsitError if any option that applies only to random patches is not None."""
    for name, value in random_sampling_options.items():
        if value is not None:
            raise UdcsitError(
                f"{name}={value!r:.80} is not valid for full frames (size=None) or a grid (stride); omit {name}"
            )


def _validate_full_frame_batch_size(dataset: PatchDataset, batch_size: int) -> None:
    """Raise UdcsitError if a batch of full frames from mixed datasets could contain different shapes."""
    if batch_size > 1 and isinstance(dataset.pairs, MixedPairs) and len(set(dataset.pairs.shapes)) > 1:
        raise UdcsitError(f"batch_size={batch_size} is not valid for full frames of different sizes; use batch_size=1")
