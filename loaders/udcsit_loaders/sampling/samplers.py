"""Samplers of `Patch` locations. An epoch has one global order, which is partitioned round-robin among the ranks."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from copy import copy
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

from torch.utils.data import DistributedSampler

from udcsit_datasets.errors import UdcsitError, validate_integer, validate_integers
from udcsit_datasets.io.pair_table import PairTable

from ..distributed import resolve_rank_and_world_size
from ..integrations.accelerate import AccelerateShardAdapter, is_accelerate_starting_iteration
from ..integrations.lightning import find_lightning_progress
from ..pairs import Data, open_pairs
from .order import Focus, PatchOrder, SamplingConfig, Size, compute_grid_patch_seed, validate_patch_size
from .patch import Patch, compute_grid_offsets
from .selection import Balance, Where, select_rows, validate_balance_values

if TYPE_CHECKING:
    from ..batching.dataset import PatchDataset


class EpochSampler(DistributedSampler[Any], ABC):
    """The base class of the samplers, which tracks the epoch and computes this rank's partition.

    Subclassing `DistributedSampler` tells Lightning that the sampler does its own partitioning. The rank is resolved
    at each use.
    """

    num_samples: int
    """The number of items per epoch over all ranks."""
    batch_size: int | None = None
    """The batch size from `set_epoch`, or None while the loader's own applies."""
    controls_batch_size = False
    """Whether the loader's batch sampler reads `batch_size`."""
    _pads_partitions = True
    """Whether the epoch is extended so that all ranks take the same number of steps, as joint training requires."""
    _dataset: Any = None
    """The `dataset` argument. If it is a `PatchDataset`, it reads ahead of this sampler."""

    def __init__(self, size: Size | None, num_replicas: int | None, rank: int | None, focus: Focus = None) -> None:
        if rank is not None and num_replicas is not None:
            resolve_rank_and_world_size(rank, num_replicas)  # Raise an error now if `rank` is out of range.
        self._requested_rank = rank
        self._requested_num_replicas = num_replicas
        self.epoch = 0
        self.start = 0
        self.size = size
        self.focus = focus
        self._is_epoch_started = False
        """Whether an iterator has yielded from `epoch`, so that the next iterator starts the next epoch."""
        self._position_version = 0
        """The number of `_set_position` calls, by which an iterator detects that it has been superseded."""
        self._configure_patches(size, focus)

    @property
    def rank(self) -> int:  # type: ignore[override]
        """The rank of this process."""
        return resolve_rank_and_world_size(self._requested_rank, self._requested_num_replicas)[0]

    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        """The number of ranks that an epoch is partitioned among."""
        return resolve_rank_and_world_size(self._requested_rank, self._requested_num_replicas)[1]

    def set_epoch(
        self, epoch: int, start: int = 0, size: Size | None = None, focus: Focus = None, batch_size: int | None = None
    ) -> None:
        """Set the epoch of the next iteration. Without this call, each iteration starts the epoch after the last.

        Args:
            epoch: The index of the epoch, from 0.
            start: For resuming, the number of the epoch's samples that all ranks together have consumed.
            size: The patch size for this and later epochs. None keeps the current size.
            focus: The focus for this and later epochs, as for `patch_loader`. None keeps the current focus, and
                "uniform" disables it.
            batch_size: The number of patches per batch on each rank, for this and later epochs. None keeps the
                current number. It requires a loader from `patch_loader`.

        Raises:
            UdcsitError: If a number is out of range, `size` does not fit the frames, or `focus` is not valid.
        """
        if is_accelerate_starting_iteration():
            return
        validate_integers(0, epoch=epoch, start=start)
        if batch_size is not None:
            batch_size = validate_integer("batch_size", batch_size, 1)
            if not self.controls_batch_size:
                raise UdcsitError(
                    f"batch_size={batch_size} requires the batch sampler of `patch_loader`; "
                    "create another DataLoader with that batch size instead"
                )
        self._set_position(epoch, start, size, focus, batch_size)

    def __len__(self) -> int:
        shard_adapter = AccelerateShardAdapter.from_call_stack()
        partition_length = len(self._compute_partition(shard_adapter))
        return partition_length if shard_adapter is None else shard_adapter.compute_length(partition_length)

    def __iter__(self) -> Iterator[Any]:
        if self._is_epoch_started:
            self._set_position(self.epoch + 1, 0, None, None, None)
        shard_adapter = AccelerateShardAdapter.from_call_stack()
        iterator = _EpochIterator(self, shard_adapter)
        if hasattr(self._dataset, "register_iterator"):
            self._dataset.register_iterator(iterator)
        return iterator if shard_adapter is None else shard_adapter.replicate_batches(iterator)

    @abstractmethod
    def generate_items(self, epoch: int, positions: range) -> Iterator[Any]:
        """Yield the items at `positions` in the global order of `epoch`."""

    @abstractmethod
    def _configure_patches(self, size: Any, focus: Focus) -> None:
        """Validate `size` and `focus`, and compute the state that depends on them."""

    def _set_position(self, epoch: int, start: int, size: Size | None, focus: Focus, batch_size: int | None) -> None:
        """Set where the next iterator starts. A `size`, `focus` or `batch_size` of None keeps the current value."""
        if size is None:
            size = self.size
        if focus is None:
            focus = self.focus
        if (size, focus) != (self.size, self.focus):
            self._configure_patches(size, focus)
            self.size = size
            self.focus = copy(focus)
        self.batch_size = batch_size or self.batch_size
        self.epoch = epoch
        self.start = start
        self._is_epoch_started = False
        self._position_version += 1

    def _compute_partition(self, shard_adapter: AccelerateShardAdapter | None) -> range:
        """Return this rank's positions in the global order, from `start` on."""
        if shard_adapter is None:
            rank, world_size = resolve_rank_and_world_size(self._requested_rank, self._requested_num_replicas)
        else:
            rank, world_size = shard_adapter.rank, shard_adapter.world_size
        stop = self.num_samples
        if self._pads_partitions:
            remaining_count = max(stop - self.start, 0)
            stop += -remaining_count % world_size
        return range(self.start + rank, stop, world_size)


class _EpochIterator(Iterator[Any]):
    """An iterator over one rank's partition of an epoch.

    torchdata saves its state, and corrects for the items that were prefetched. The keys of the state are stored in
    users' checkpoints, so they must not change. "taken" is the number of items that this iterator has yielded.
    """

    def __init__(self, sampler: EpochSampler, shard_adapter: AccelerateShardAdapter | None) -> None:
        self._sampler = sampler
        self._shard_adapter = shard_adapter
        self.last_item: Any = None
        settings = {name: getattr(sampler, name) for name in ("epoch", "start", "size", "focus", "batch_size")}
        self.load_state_dict(settings | {"taken": 0})

    def __next__(self) -> Any:
        # If the versions differ, `set_epoch` has since set the epoch of the next iteration.
        if self._sampler._position_version == self._position_version:
            self._sampler._is_epoch_started = True
        self.last_item = self._peeked_items.popleft() if self._peeked_items else next(self._items)
        self._yielded_count += 1
        return self.last_item

    def peek_items(self, start: int, stop: int) -> list[Any]:
        """Return a slice of the items that have yet to be yielded. This does not change the iterator's state."""
        self._peeked_items.extend(islice(self._items, max(stop - len(self._peeked_items), 0)))
        return list(islice(self._peeked_items, start, stop))

    def state_dict(self) -> dict[str, Any]:
        return self._initial_state | {"taken": self._yielded_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        progress = find_lightning_progress()
        if progress is not None and progress.epoch != state["epoch"]:
            state = state | {"epoch": progress.epoch, "start": 0, "taken": 0}
        self._initial_state = dict(state)
        self._yielded_count: int = state["taken"]
        self._peeked_items: deque[Any] = deque()
        sampler = self._sampler
        sampler._set_position(
            state["epoch"], state["start"], state["size"], state.get("focus"), state.get("batch_size")
        )
        self._position_version = sampler._position_version
        partition = sampler._compute_partition(self._shard_adapter)
        self._items = sampler.generate_items(state["epoch"], partition[self._yielded_count :])
        sampler._is_epoch_started = self._yielded_count > 0


class RandomPatchSampler(EpochSampler):
    """A sampler of random `Patch`es. Every iteration over it starts a new epoch.

    Args:
        dataset: The `PatchDataset` that will read the patches.
        size: The side length of a patch, or (height, width).
        num_samples: The number of patches per epoch over all ranks. The default is the number of selected pairs times
            `patches_per_frame`.
        where: The values that selected pairs must have, by column.
        balance: Columns whose values are sampled equally often, weights by value, or one weight for each pair.
        focus: The flare type that patches must contain, or weights for several types.
        uniform_share: If `focus` is one flare type, the fraction of patches that are still sampled uniformly.
        patches_per_frame: The number of consecutive patches from one horizontal band of a frame.
        seed: With the epoch, it determines every patch.
        num_replicas: The number of ranks that an epoch is partitioned among. The default is the launcher's world size.
        rank: The rank of this process. The default is the launcher's.

    Raises:
        UdcsitError: If an argument is not valid, or no patch can be sampled.

    Example:
        >>> dataset = PatchDataset("udcsit")
        >>> sampler = RandomPatchSampler(dataset, 64, num_samples=32)
        >>> len(torch.utils.data.DataLoader(dataset, 8, sampler=sampler, collate_fn=PatchDataset.collate))
        4
    """

    def __init__(
        self,
        dataset: "PatchDataset | Data",
        size: Size = 256,
        *,
        num_samples: int | None = None,
        where: Where = None,
        balance: Balance = None,
        focus: Focus = None,
        uniform_share: float = 0.0,
        patches_per_frame: int = 1,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        validate_integers(1, num_samples=num_samples)
        self._dataset = dataset
        self._pairs = _get_pairs(dataset)
        self._config = SamplingConfig(where, balance, focus, uniform_share, patches_per_frame, seed)
        validate_balance_values(self._pairs, balance)
        super().__init__(size, num_replicas, rank, copy(focus))
        self.num_samples = len(self._order.rows) * patches_per_frame if num_samples is None else num_samples

    def generate_items(self, epoch: int, positions: range) -> Iterator[Patch]:
        """Yield the random patches at `positions` in `epoch`."""
        order = self._order  # A later `set_epoch` must not affect this iterator.
        return (order.sample_patch(epoch, position) for position in positions)

    def _configure_patches(self, size: Size, focus: Focus) -> None:
        self._order = PatchOrder(self._pairs, size, self._config.replace_focus(focus))


class GridPatchSampler(EpochSampler):
    """A sampler of every `Patch` of a grid, in order, and exactly once over all ranks.

    Args:
        dataset: The `PatchDataset` that will read the patches.
        size: The side length of a patch, or (height, width). None yields full frames.
        stride: The distance between adjacent patches. The default is `size`. The last patch of a row or column is
            shifted to end at the border.
        where: The values that selected pairs must have, by column.
        seed: The seed of the patches' augmentation.
        num_replicas: The number of ranks that an epoch is partitioned among. The default is the launcher's world size.
        rank: The rank of this process. The default is the launcher's.

    Raises:
        UdcsitError: If `size` does not fit the frames, or `where` selects no pair.

    Example:
        >>> [patch.left for patch in GridPatchSampler(PatchDataset("udcsit"), 128, stride=64)][:3]
        [0, 64, 128]
    """

    _pads_partitions = False

    def __init__(
        self,
        dataset: "PatchDataset | Data",
        size: Size | None = None,
        *,
        stride: int | None = None,
        where: Where = None,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        validate_integers(1, stride=stride)
        self._dataset = dataset
        self._pairs = _get_pairs(dataset)
        self._stride = stride
        self._seed = seed
        self._rows = select_rows(self._pairs, where)
        super().__init__(size, num_replicas, rank)

    def generate_items(self, epoch: int, positions: range) -> Iterator[Patch]:
        """Yield the grid patches at `positions`. `epoch` affects only their augmentation seeds."""
        for position in positions:
            grid_index = bisect_right(self._grid_starts, position) - 1
            window = self._grids[grid_index][position - self._grid_starts[grid_index]]
            seed = compute_grid_patch_seed(self._seed, epoch, position)
            yield Patch(int(self._rows[grid_index]), *window, seed)

    def _configure_patches(self, size: Size | None, focus: Focus) -> None:
        if focus is not None:
            raise UdcsitError(f"focus={focus!r} is not valid for full frames or a grid; omit focus")
        frame_shapes = [self._pairs.shapes[row] for row in self._rows]
        patch_size = None if size is None else validate_patch_size(size, frame_shapes)
        grid_by_shape = {shape: self._compute_grid(shape[1:], patch_size) for shape in set(frame_shapes)}
        self._grids = [grid_by_shape[shape] for shape in frame_shapes]
        self._grid_starts = [0, *accumulate(map(len, self._grids))]
        self.num_samples = self._grid_starts[-1]

    def _compute_grid(
        self, frame_size: tuple[int, int], patch_size: tuple[int, int] | None
    ) -> list[tuple[int, int, int, int]]:
        """Return the (top, left, height, width) of each patch of one frame, in row-major order."""
        frame_height, frame_width = frame_size
        height, width = frame_size if patch_size is None else patch_size
        top_offsets = compute_grid_offsets(frame_height, height, self._stride or height)
        left_offsets = compute_grid_offsets(frame_width, width, self._stride or width)
        return [(top, left, height, width) for top in top_offsets for left in left_offsets]


def _get_pairs(dataset: Any) -> PairTable:
    """Return the pairs of a `PatchDataset`, or open any other `dataset` argument."""
    return open_pairs(getattr(dataset, "pairs", dataset))
