"""The batch sampler of `patch_loader`, whose batch size `set_epoch` can change."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import BatchSampler, DataLoader

from udcsit_datasets.errors import UdcsitError

from ..integrations.lightning import find_lightning_progress, is_lightning_fitting
from .samplers import EpochSampler

_UPSTREAM_MODULES = ("torch.utils.data.sampler", "torchdata.stateful_dataloader.sampler")
_ITEMS_STATE_KEY = "sampler_iter_state"
"""torchdata's key for the state of a sampler's iterator. It is stored in users' checkpoints."""


class EpochBatchSampler(BatchSampler):
    """A `BatchSampler` that uses the batch size of its sampler's epoch."""

    sampler: EpochSampler
    _lightning_batch_size: int | None = None
    """The batch size from which Lightning last computed the length of an epoch."""

    def __init__(self, sampler: EpochSampler, batch_size: int, drop_last: bool) -> None:
        super().__init__(sampler, batch_size, drop_last)
        sampler.controls_batch_size = True

    @property
    def batch_size(self) -> int:
        """The batch size from `set_epoch`, or else the one from the constructor."""
        return self.sampler.batch_size or self._default_batch_size

    @batch_size.setter
    def batch_size(self, batch_size: int) -> None:
        self._default_batch_size = batch_size

    def __iter__(self) -> Iterator[list[Any]]:
        return _BatchIterator(self)

    def __len__(self) -> int:
        if find_lightning_progress() is not None:
            self._lightning_batch_size = self.batch_size
        return super().__len__()

    def validate_lightning_epoch_length(self) -> None:
        """Raise UdcsitError if Lightning has a stale length, with which it would drop batches or skip validation."""
        if self._lightning_batch_size not in (None, self.batch_size) and is_lightning_fitting():
            raise UdcsitError(
                f"batch_size={self.batch_size} is not valid, because Lightning computed the epoch's length for "
                f"{self._lightning_batch_size}; call `set_epoch` in `train_dataloader`, and pass "
                "reload_dataloaders_every_n_epochs=1 to the Trainer"
            )


class _BatchIterator(Iterator[list[Any]]):
    """An iterator over the batches of one epoch, whose state torchdata can save.

    It starts at its first use, since Lightning calls `set_epoch` after `iter`. A later `set_epoch` does not affect it.
    """

    def __init__(self, batch_sampler: EpochBatchSampler) -> None:
        self._batch_sampler = batch_sampler
        self._items: Any = None
        self._is_first_batch = True

    def __next__(self) -> list[Any]:
        self._start_epoch()
        if self._is_first_batch:
            self._batch_sampler.validate_lightning_epoch_length()
            self._is_first_batch = False
        batch = list(islice(self._items, self._batch_size))
        if not batch or (self._batch_sampler.drop_last and len(batch) < self._batch_size):
            raise StopIteration
        return batch

    def state_dict(self) -> dict[str, Any]:
        self._start_epoch()
        return {_ITEMS_STATE_KEY: self._items.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._start_epoch()
        self._items.load_state_dict(state[_ITEMS_STATE_KEY])
        self._batch_size = self._batch_sampler.batch_size

    def _start_epoch(self) -> None:
        if self._items is None:
            self._items = iter(self._batch_sampler.sampler)
            self._batch_size = self._batch_sampler.batch_size


def replace_batch_sampler(loader: DataLoader[Any]) -> None:
    """Give `loader` an `EpochBatchSampler`, unless its class has a batch sampler other than torch's or torchdata's.

    Passing `batch_sampler` to a DataLoader would hide the sampler from `loader.sampler`, and assigning it is an error.
    """
    original: Any = loader.batch_sampler
    if type(original).__module__ in _UPSTREAM_MODULES:
        vars(loader)["batch_sampler"] = EpochBatchSampler(original.sampler, original.batch_size, original.drop_last)
