"""Patches from a streaming dataset. One buffer of pairs is sampled while the next is fetched."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import batched, count, islice
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from udcsit_datasets.errors import UdcsitError, validate_integers
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.io.integrity import validate_frame_metadata, verify_sampled_rows
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.labels import LABELS, parse_label_filter

from ..sampling.order import Focus, PatchOrder, SamplingConfig, Size, validate_patch_size
from ..sampling.patch import UNIFORM, Patch
from ..sampling.samplers import EpochSampler, GridPatchSampler
from ..sampling.selection import NoCandidatesError, compute_selection_mask, format_value_counts, parse_balance_columns
from .dataset import LazySamples
from .reader import BatchReader

type StreamItem = tuple[PairTable, Patch]
"""A buffer of pairs, and the location of a patch in it."""

STREAM_PATCHES_PER_FRAME = 8
"""The default of `patches_per_frame` for a stream."""
_PAIRS_PER_BUFFER = 8
_UNKNOWN_LENGTH = 2**62
"""The `num_samples` of an epoch that ends with the stream."""


class StreamPatchDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """A dataset that reads the items of a `StreamSampler`."""

    def __init__(self, stream: Any, reader: BatchReader) -> None:
        self._stream = stream
        self._reader = reader

    @cached_property
    def encoding(self) -> Encoding:
        """The encoding of the first pair, as for a `PatchDataset`."""
        rows = self._stream.with_format("arrow").iter(batch_size=1)
        return PairTable(next(iter(rows))).encodings[0]

    def __getitems__(self, items: Sequence[StreamItem | None]) -> LazySamples:
        sources, patches = zip(*filter(None, items), strict=True)
        self._reader.validate_columns(sources[0])
        return LazySamples.from_patches(self._reader, sources, patches)


class StreamSampler(EpochSampler):
    """A sampler that yields each patch with its buffer of pairs. Every rank reads the entire stream."""

    def __init__(
        self,
        stream: Any,
        size: Size | None,
        stride: int | None,
        config: SamplingConfig,
        num_samples: int | None,
        num_replicas: int | None,
        rank: int | None,
    ) -> None:
        validate_integers(1, num_samples=num_samples)
        self._where = config.where or {}
        # Validate the label values of `where` before any row is fetched.
        parse_label_filter(
            {name: value for name, value in self._where.items() if name in LABELS and not callable(value)}
        )
        self._balance_columns = parse_balance_columns(config.balance)
        if config.balance is not None and not self._balance_columns:
            raise UdcsitError(f"balance must name columns when streaming=True; got {config.balance!r:.80}")
        self._stream = stream
        self._stride = stride
        self._config = config
        self._is_random = size is not None and stride is None
        self._pads_partitions = self._is_random
        self.num_samples = _UNKNOWN_LENGTH if num_samples is None else num_samples
        super().__init__(size, num_replicas, rank, config.focus)

    def __len__(self) -> int:
        if self.num_samples == _UNKNOWN_LENGTH:
            raise TypeError("a stream has no length unless num_samples is given")
        return super().__len__()

    def generate_items(self, epoch: int, positions: range) -> Iterator[StreamItem]:
        """Yield the items at `positions` in `epoch`, by reading the stream from its start."""
        items = self._generate_random_items(epoch) if self._is_random else self._generate_grid_items(epoch)
        if not self._pads_partitions or self.num_samples != _UNKNOWN_LENGTH:
            return islice(items, positions.start, positions.stop, positions.step)
        # An epoch of unknown length cannot be padded, so the last step is omitted unless it has an item for each rank.
        world_size = positions.step
        completed_steps, rank = divmod(positions.start - self.start, world_size)
        steps = batched(islice(items, self.start, None), world_size)
        return (step[rank] for step in islice(steps, completed_steps, None) if len(step) == world_size)

    def _configure_patches(self, size: Size | None, focus: Focus) -> None:
        # A buffer is in memory, so consecutive patches can come from different frames at no cost.
        self._buffer_config = replace(self._config.replace_focus(focus), patches_per_frame=1)
        features = self._stream.features or {}
        frame_shape = getattr(features.get("lq"), "shape", None)
        if isinstance(frame_shape, tuple) and size is not None:
            validate_patch_size(size, [frame_shape])

    def _generate_grid_items(self, epoch: int) -> Iterator[StreamItem]:
        """Yield the grid patches or full frames of all ranks, in the stream's order."""
        for buffer_index, rows in enumerate(self._prefetch_buffers(epoch, 0)):
            pairs = _create_buffer(rows, verify=buffer_index == 0)
            grid = GridPatchSampler(pairs, self.size, stride=self._stride, seed=self._config.seed, num_replicas=1)
            for patch in grid.generate_items(_compute_buffer_epoch(epoch, buffer_index), range(grid.num_samples)):
                yield pairs, patch

    def _generate_random_items(self, epoch: int) -> Iterator[StreamItem]:
        """Yield the random patches of all ranks. If `num_samples` is set, the stream is repeated indefinitely."""
        buffer_indices = count()
        for cycle in count():
            has_yielded = False
            last_error = None
            # To maintain the weights, the last row of each stratum stays in the buffer until another one arrives.
            retained_rows: dict[tuple[Any, ...], pa.Table] = {}
            for rows in self._prefetch_buffers(epoch, cycle):
                pairs = _create_buffer([*rows, *retained_rows.values()], verify=not has_yielded)
                buffer_epoch = _compute_buffer_epoch(epoch, next(buffer_indices))
                assert self.size is not None
                try:
                    order = PatchOrder(pairs, self.size, self._buffer_config, allow_missing_focus=True)
                except NoCandidatesError as error:
                    last_error = error
                    continue
                new_rows_by_focus = _select_new_rows(order, len(rows))
                new_row_count = len(set().union(*new_rows_by_focus.values()))
                for position in range(new_row_count * self._config.patches_per_frame):
                    has_yielded = True
                    yield pairs, order.sample_patch(buffer_epoch, position)
                for stratum, row in self._find_last_row_by_stratum(pairs, new_rows_by_focus).items():
                    retained_rows[stratum] = rows[row]
            if not has_yielded:
                raise UdcsitError(f"in the entire stream, {last_error}")
            if self.num_samples == _UNKNOWN_LENGTH:
                return

    def _find_last_row_by_stratum(
        self, pairs: PairTable, rows_by_focus: Mapping[str, list[int]]
    ) -> dict[tuple[Any, ...], int]:
        """Return the last row for each combination of a focus and balanced values, if `balance` or weights are set."""
        columns = [pairs.get_values(name) for name in self._balance_columns]
        if not columns and not isinstance(self.focus, Mapping):
            return {}
        return {
            (focus, *(values[row] for values in columns)): row for focus, rows in rows_by_focus.items() for row in rows
        }

    def _prefetch_buffers(self, epoch: int, cycle: int) -> Iterator[list[pa.Table]]:
        """Yield lists of one-row tables, while a thread fetches the next list."""
        selected_rows = self._generate_selected_rows(epoch, cycle)

        def fetch_buffer() -> list[pa.Table]:
            return list(islice(selected_rows, _PAIRS_PER_BUFFER))

        with ThreadPoolExecutor(1) as executor:
            next_buffer = executor.submit(fetch_buffer)
            while rows := next_buffer.result():
                next_buffer = executor.submit(fetch_buffer)
                yield rows

    def _generate_selected_rows(self, epoch: int, cycle: int) -> Iterator[pa.Table]:
        """Yield each row that matches `where` as a one-row table. Random sampling shuffles the shards."""
        stream = self._stream.with_format("arrow")
        shard_indices = np.arange(stream.num_shards)
        if self._is_random:
            np.random.default_rng([self._config.seed, epoch, cycle]).shuffle(shard_indices)
        value_counts: dict[str, Counter[Any]] = {column: Counter() for column in self._where}
        has_match = False
        for shard_index in shard_indices.tolist():
            for row in stream.shard(len(shard_indices), shard_index).iter(batch_size=1):
                pairs = PairTable(row)
                if compute_selection_mask(pairs, self._where)[0]:
                    has_match = True
                    yield row
                elif not has_match:
                    for column, counts in value_counts.items():
                        counts.update(pairs.get_values(column))
        if not has_match:
            raise UdcsitError(
                f"where={self._where} selects no pairs. The stream has {format_value_counts(value_counts)}"
            )


def _create_buffer(rows: list[pa.Table], verify: bool) -> PairTable:
    """Concatenate and validate `rows`. With `verify`, also check a sample of them against their hashes."""
    pairs = PairTable(pa.concat_tables(rows))
    validate_frame_metadata(pairs)
    if verify:
        verify_sampled_rows(pairs)
    return pairs


def _compute_buffer_epoch(epoch: int, buffer_index: int) -> int:
    """Return the epoch number with which a buffer is sampled, which is unique to `epoch` and `buffer_index`."""
    return epoch * 2**32 + buffer_index


def _select_new_rows(order: PatchOrder, fetched_count: int) -> dict[str, list[int]]:
    """Return the candidate rows of each focus among a buffer's first `fetched_count`, which precede retained rows."""
    rows_by_focus = order.rows_by_focus if order.rows_by_focus else {UNIFORM: order.rows}
    return {focus: [row for row in rows.tolist() if row < fetched_count] for focus, rows in rows_by_focus.items()}
