"""The torch dataset that reads the patches at a sampler's locations."""

from collections import UserList
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.revisions import StorageOptions

from ..pairs import SOURCE_COLUMN, Data, MixedPairs, RemoteOptions, open_pairs
from ..sampling.patch import Patch
from .device import Device
from .read_ahead import PatchIterator, ReadAhead, ReadAheadRegistry
from .reader import BatchReader, Transform

type Sample = dict[str, Any]


class LazySamples(UserList[Sample]):
    """A list of samples that are read at first access. `collate_samples` instead reads them directly into a batch."""

    _reader: BatchReader
    _sources: Sequence[PairTable]
    _patches: Sequence[Patch]
    _read_ahead: ReadAhead | None

    @classmethod
    def from_patches(
        cls,
        reader: BatchReader,
        sources: Sequence[PairTable],
        patches: Sequence[Patch],
        read_ahead: ReadAhead | None = None,
    ) -> "LazySamples":
        """Create the list without reading it. `__init__` keeps its signature, since slicing a `UserList` calls it."""
        samples = cls.__new__(cls)
        samples._reader = reader
        samples._sources = sources
        samples._patches = patches
        samples._read_ahead = read_ahead
        return samples

    @cached_property
    def data(self) -> list[Sample]:  # type: ignore[override]
        """The samples, which `UserList` accesses through this attribute."""
        if self._reader.transfer is not None and torch.utils.data.get_worker_info() is not None:
            raise UdcsitError("with `device` and workers, collate_fn must be PatchDataset.collate; omit one of them")
        batch = self.read_batch(use_shared_memory=False)
        return [{name: values[index] for name, values in batch.items()} for index in range(len(self._patches))]

    @property
    def is_loaded(self) -> bool:
        """Whether the samples have been accessed, and so may have been modified."""
        return "data" in vars(self)

    def read_batch(self, use_shared_memory: bool) -> dict[str, Any]:
        """Read all samples into one batch."""
        if self._read_ahead is not None:
            return self._read_ahead.read_batch(self._patches)
        return self._reader.read_batch(self._sources, self._patches, use_shared_memory)


def collate_samples(samples: Iterable[Sample]) -> dict[str, Any]:
    """Collate `samples` as PyTorch's `default_collate` does, but faster if they are from a `PatchDataset`."""
    if isinstance(samples, LazySamples) and not samples.is_loaded:
        return samples.read_batch(use_shared_memory=True)
    return torch.utils.data.default_collate(list(samples))


class PatchDataset(torch.utils.data.Dataset[Sample]):
    """A torch dataset for a custom DataLoader. Its index is a `Patch`, or a row index for the full frame.

    `collate_fn=PatchDataset.collate` is faster than the default collate function.

    Args:
        ds: A split from `load_dataset`, a directory, a URL or a Hub repo, or a dict of several by name.
        split: The split of a directory or repo. The default is "train".
        revision: The tag of a directory or repo.
        transform: A function that takes and returns `{"lq": ..., "gt": ...}`, as torchvision's v2 transforms do.
        raw: Whether to keep the raw values instead of normalizing them to 0..1.
        maps: Whether to add the five maps to each sample.
        columns: Additional columns for each sample.
        device: The device that samples and batches are moved to.
        streaming: Whether remote frames are read by byte ranges. The default is True for a URL, and False for the Hub.
        storage_options: The arguments of the URL's fsspec file system.
        cache_dir: The directory for remote data.
        max_cache_bytes: The maximum size of the cache of byte ranges.

    Raises:
        UdcsitError: If `ds` is a stream, lacks a column, or has been cropped or scaled by a `map`.

    Example:
        >>> PatchDataset("udcsit")[Patch(row=0, top=10, left=20, height=32, width=48)]["lq"].shape
        torch.Size([4, 32, 48])
    """

    collate = staticmethod(collate_samples)

    def __init__(
        self,
        ds: "Data | Mapping[str, Data]",
        *,
        split: str | None = None,
        revision: str | None = None,
        transform: Transform | None = None,
        raw: bool = False,
        maps: bool = False,
        columns: Sequence[str] = (),
        device: Device = None,
        streaming: bool | None = None,
        storage_options: StorageOptions = None,
        cache_dir: str | Path | None = None,
        max_cache_bytes: int | None = None,
    ) -> None:
        remote_options = RemoteOptions(streaming, storage_options, cache_dir, max_cache_bytes)
        self.pairs: PairTable = open_pairs(ds, split, revision, "train", remote_options)
        self._read_aheads = ReadAheadRegistry()
        column_names = [columns] if isinstance(columns, str) else list(columns)
        if isinstance(self.pairs, MixedPairs):
            column_names.append(SOURCE_COLUMN)
        self._reader = BatchReader(transform, raw, maps, column_names, device)
        self._reader.validate_columns(self.pairs)
        # Reading one pixel imports the decompressor of compact frames. Otherwise each worker would, in every epoch.
        self.pairs.read_window("lq", 0, 0, 0, 1, 1)

    @property
    def encoding(self) -> Encoding:
        """The levels, Bayer cell and color parameters of the first pair. Save it with a model trained on this data."""
        return self.pairs.encodings[0]

    def register_iterator(self, iterator: PatchIterator) -> None:
        """Read ahead of the patches that `iterator` yields. The samplers call this for each of their iterators."""
        self._read_aheads.add_iterator(iterator, ReadAhead(self._reader, self.pairs, iterator))

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: Patch | int) -> Sample:
        return self._create_lazy_samples([index])[0]

    def __getitems__(self, indices: Sequence[Patch | int | None]) -> Sequence[Sample]:
        """Return the samples of one batch, skipping the None with which `AccelerateShardAdapter` pads it."""
        unpadded_indices = [index for index in indices if index is not None]
        if type(self).__getitem__ is not PatchDataset.__getitem__:  # A subclass's override must see every sample.
            return [self[index] for index in unpadded_indices]
        read_ahead = self._read_aheads.find_read_ahead(unpadded_indices[-1]) if unpadded_indices else None
        return self._create_lazy_samples(unpadded_indices, read_ahead)

    def _create_lazy_samples(self, indices: Sequence[Patch | int], read_ahead: ReadAhead | None = None) -> LazySamples:
        patches = [self._resolve_index(index) for index in indices]
        return LazySamples.from_patches(self._reader, [self.pairs] * len(patches), patches, read_ahead)

    def _resolve_index(self, index: Patch | int) -> Patch:
        """Return `index` as a `Patch`. Raise IndexError if it is out of bounds."""
        if not isinstance(index, Patch):
            row = range(len(self))[index]  # This resolves a negative index.
            _, height, width = self.pairs.shapes[row]
            return Patch(row, 0, 0, height, width, seed=row)
        _, height, width = self.pairs.shapes[index.row]
        if not (0 <= index.top <= height - index.height and 0 <= index.left <= width - index.width):
            raise IndexError(f"{index} is out of bounds for its frame of {height}×{width}")
        return index
