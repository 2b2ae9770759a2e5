"""The transfer of batches to a device: from pinned memory, on a side stream, and as raw values where possible."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch

from udcsit_datasets.errors import UdcsitError

from ..transforms import normalize
from .transport import TensorAllocator

type Device = torch.device | str | None

_LEVEL_KEYS = ("black_level", "white_level", "reinhard")


def resolve_device(device: torch.device | str) -> torch.device:
    """Return `device` as a `torch.device`. Raise UdcsitError if it is not valid or not available."""
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise UdcsitError(f'device={device!r} cannot be used: {cause}. Pass "cpu", or omit device') from None
    return torch.device(device)


@dataclass(frozen=True)
class DeviceTransfer:
    """The transfer of a loader's batches to `device`.

    Attributes:
        device: The target device.
        normalizes: Whether the batches have raw values, which are normalized on the device.
        requested_columns: The `columns` of the loader. Any level among them stays in the batch.
    """

    device: torch.device
    normalizes: bool
    requested_columns: Sequence[str]

    def get_pinned_allocator(self) -> TensorAllocator | None:
        """Return the allocator of pinned memory, or None if the device or this process cannot use such memory."""
        if self.device.type != "cuda" or torch.utils.data.get_worker_info() is not None:
            return None
        return _allocate_pinned_tensor

    def deliver_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Move `batch` to the device. A worker cannot, so its batch is moved when the training process unpickles it."""
        if torch.utils.data.get_worker_info() is not None:
            return _UnmovedBatch(batch, self)
        return self.move_batch(batch)

    def move_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return `batch` on the device. Work that is later queued on the current stream waits for the copy."""
        tensors = {name: value for name, value in batch.items() if torch.is_tensor(value)}
        if self.device.type == "cuda":
            tensors = _copy_on_side_stream(tensors, self.device)
        else:
            tensors = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        moved_batch = batch | tensors
        if not self.normalizes:
            return moved_batch
        # `normalize` branches on "reinhard", which would synchronize with the device if it were read there.
        normalized_batch = normalize(moved_batch | {"reinhard": batch["reinhard"]}, self.device)
        for name in _LEVEL_KEYS:
            if name in self.requested_columns:
                normalized_batch[name] = moved_batch[name]
            else:
                del normalized_batch[name]
        return normalized_batch


class _UnmovedBatch(dict[str, Any]):
    """A worker's batch, which unpickles as a batch on the device. Its own entries are empty."""

    def __init__(self, batch: dict[str, Any], transfer: DeviceTransfer) -> None:
        self._batch = batch
        self._transfer = transfer

    def __reduce__(self) -> tuple[Any, ...]:
        return self._transfer.move_batch, (self._batch,)


def _allocate_pinned_tensor(shape: tuple[int, ...], dtype: np.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype.name), device="cpu", pin_memory=True)


@cache
def _get_side_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def _copy_on_side_stream(tensors: dict[str, torch.Tensor], device: torch.device) -> dict[str, torch.Tensor]:
    """Copy `tensors` to a CUDA device, concurrently with the work that is already queued on its current stream."""
    current_stream = torch.cuda.current_stream(device)
    side_stream = _get_side_stream(current_stream.device_index)
    with torch.cuda.stream(side_stream):
        copies = {
            name: tensor.pin_memory().to(side_stream.device, non_blocking=True) for name, tensor in tensors.items()
        }
    current_stream.wait_stream(side_stream)
    for copy in copies.values():
        copy.record_stream(current_stream)  # Otherwise the side stream could reuse its memory too early.
    return copies
