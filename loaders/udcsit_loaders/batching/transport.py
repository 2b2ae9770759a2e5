"""Allocation of batches, and their zero-copy transfer from a DataLoader worker to the training process.

PyTorch allocates new shared memory for each tensor of each batch, which costs more than reading the patches. Here a
worker reuses slabs of shared memory. It reuses a slab only when neither process refers to the batch in it, and never
if the training process has forked since it received that batch, because the child may still refer to it.
"""

import copy
import math
import multiprocessing
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np
import torch

from udcsit_datasets.io.resources import allocate_pooled_array

type BatchLayout = dict[str, tuple[tuple[int, ...], np.dtype]]
"""The shape and dtype of each array of a batch."""
type TensorAllocator = Callable[[tuple[int, ...], np.dtype], torch.Tensor]

_ALIGNMENT_BYTES = 64
_MAX_POOLED_SLABS = 6
"""The size of a worker's pool. More slabs are allocated while the user keeps batches, and are freed with those."""
_MAX_REFERENCED_SLABS = 64
"""Each slab uses a file descriptor of the training process, so while it refers to this many, batches are copied."""
_INLINE_DTYPES = (torch.int64, torch.float32, torch.bool)

# The states of a slab, which both processes access in its first byte.
_FREE = 0
_SENT = 1
_RETIRED = 2


class _Slab:
    """A block of shared memory that a worker owns: one state byte, and then the arrays of a batch."""

    def __init__(self, byte_count: int) -> None:
        self.tensor = torch.zeros(byte_count, dtype=torch.uint8).share_memory_()
        self.state = self.tensor.numpy()[:1]
        self._memory_reference: weakref.ref[np.ndarray] | None = None

    @property
    def is_available(self) -> bool:
        """Whether neither the worker nor the training process refers to the slab's memory."""
        return self.state[0] == _FREE and (self._memory_reference is None or self._memory_reference() is None)

    def acquire_memory(self) -> np.ndarray:
        """Return the slab's bytes. The slab is unavailable for as long as that array or a view of it exists."""
        memory = self.tensor.numpy()
        self._memory_reference = weakref.ref(memory)
        return memory


_slab_pool: list[_Slab] = []
"""In a worker, the slabs that it may reuse."""
_mapped_slabs_by_worker: dict[int, dict[int, torch.Tensor]] = {}
"""In the training process, the slabs of each running worker, by PID and address, least recently used first."""
_referenced_slabs: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
"""In the training process, the memory of the slabs that batches still refer to."""
_fork_count = 0


def _increment_fork_count() -> None:
    global _fork_count
    _fork_count += 1


def _clear_inherited_slabs() -> None:
    _slab_pool.clear()
    _mapped_slabs_by_worker.clear()


os.register_at_fork(before=_increment_fork_count, after_in_child=_clear_inherited_slabs)


class _SlabTensorPlaceholder(NamedTuple):
    """The pickled form of a tensor whose values are in the slab."""

    tensor_type: type[torch.Tensor]


class _InlineTensor(NamedTuple):
    """The pickled form of a small tensor, which is transferred faster as bytes than in its own shared memory."""

    array: np.ndarray


class Batch(dict[str, Any]):
    """A dict of tensors. Those in `layout` may be in a slab, and then reach the training process without a copy.

    Attributes:
        arrays: NumPy views of the tensors in `layout`, which are uninitialized until the caller fills them.
    """

    def __init__(
        self,
        layout: BatchLayout,
        tensor_types: Mapping[str, type[torch.Tensor]],
        use_shared_memory: bool,
        allocate_tensor: TensorAllocator | None = None,
    ) -> None:
        self._layout = layout
        self._slab = None
        if allocate_tensor is not None:
            tensors = {name: allocate_tensor(shape, dtype) for name, (shape, dtype) in layout.items()}
            self.arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        else:
            if use_shared_memory and torch.utils.data.get_worker_info() is not None:
                self._slab = _acquire_slab(_compute_offsets(layout)[-1])
                self.arrays = _create_views(self._slab.acquire_memory(), layout)
            else:
                self.arrays = {name: allocate_pooled_array(shape, dtype) for name, (shape, dtype) in layout.items()}
            tensors = {name: torch.from_numpy(array) for name, array in self.arrays.items()}
        super().__init__({name: tensor.as_subclass(tensor_types[name]) for name, tensor in tensors.items()})

    def to_loader_output(self) -> dict[str, Any]:
        """Return a plain dict, unless the batch is in a slab, in which case unpickling will produce one."""
        return dict(self) if self._slab is None else self

    def __copy__(self) -> dict[str, Any]:
        return dict(self)

    def __deepcopy__(self, memo: Any) -> dict[str, Any]:
        return copy.deepcopy(dict(self), memo)

    def __reduce__(self) -> tuple[Any, ...]:
        slab = self._slab
        self._slab = None  # A slab is sent only once.
        entries: dict[str, Any] = {}
        for name, value in self.items():
            if slab is not None and self._is_original_tensor(name):
                entries[name] = _SlabTensorPlaceholder(type(value))
            elif _is_small_plain_tensor(value):
                entries[name] = _InlineTensor(value.numpy())
            else:
                entries[name] = value
        slab_tensor = None
        if slab is not None:
            slab.state[0] = _SENT
            slab_tensor = slab.tensor
        return _rebuild_batch, (entries, slab_tensor, self._layout, os.getpid())

    def _is_original_tensor(self, name: str) -> bool:
        """Return whether `self[name]` still is `arrays[name]`, which a collate function may have replaced."""
        value = self[name]
        array = self.arrays.get(name)
        if array is None or not isinstance(value, torch.Tensor) or not value.is_contiguous():
            return False
        return (
            value.data_ptr() == array.ctypes.data
            and value.shape == array.shape
            and value.dtype == torch.from_numpy(array).dtype
        )


def _is_small_plain_tensor(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.ndim <= 2
        and not value.requires_grad
        and value.dtype in _INLINE_DTYPES
    )


def _acquire_slab(byte_count: int) -> _Slab:
    """Return an available slab of at least `byte_count` bytes from the pool, or allocate one."""
    _slab_pool[:] = [
        slab for slab in _slab_pool if slab.state[0] != _RETIRED and byte_count <= len(slab.tensor) < 2 * byte_count
    ]
    for slab in _slab_pool:
        if slab.is_available:
            return slab
    _slab_pool.append(_Slab(byte_count))
    del _slab_pool[:-_MAX_POOLED_SLABS]
    return _slab_pool[-1]


def _rebuild_batch(
    entries: dict[str, Any], slab: torch.Tensor | None, layout: BatchLayout, worker_pid: int
) -> dict[str, Any]:
    """Unpickle a `Batch` as a plain dict, and release its slab when the last view of it is garbage-collected."""
    arrays = {}
    if slab is not None:
        _retain_mapping(worker_pid, slab)
        memory = slab.numpy()  # Every view of the batch has this object as its base.
        finalizer = weakref.finalize(memory, _release_slab, slab, os.getpid(), _fork_count)
        finalizer.atexit = False
        _referenced_slabs[id(memory)] = memory
        must_copy = len(_referenced_slabs) > _MAX_REFERENCED_SLABS
        arrays = _create_views(memory.copy() if must_copy else memory, layout)
    for name, entry in entries.items():
        if isinstance(entry, _SlabTensorPlaceholder):
            entries[name] = torch.from_numpy(arrays[name]).as_subclass(entry.tensor_type)
        elif isinstance(entry, _InlineTensor):
            entries[name] = torch.from_numpy(entry.array)
    return entries


def _release_slab(slab: torch.Tensor, receiver_pid: int, fork_count_at_receipt: int) -> None:
    """Mark `slab` as free, or as retired if the receiving process has forked since. Do nothing in a forked child."""
    if os.getpid() == receiver_pid:
        slab.numpy()[0] = _FREE if fork_count_at_receipt == _fork_count else _RETIRED


def _retain_mapping(worker_pid: int, slab: torch.Tensor) -> None:
    """Keep a reference to `slab`. Otherwise PyTorch would map it again for each batch, with a fault for each page."""
    if worker_pid not in _mapped_slabs_by_worker:
        worker = next((child for child in multiprocessing.active_children() if child.pid == worker_pid), None)
        if worker is None:
            return
        _mapped_slabs_by_worker[worker_pid] = {}
        threading.Thread(target=_unmap_slabs_after_exit, args=(worker, worker_pid), daemon=True).start()
    # The worker may exit, and its entry be removed, at any time.
    mapped_slabs = _mapped_slabs_by_worker.get(worker_pid, {})
    address = slab.data_ptr()
    mapped_slabs[address] = mapped_slabs.pop(address, slab)  # Move it to the end.
    evicted_addresses = [key for key, mapped_slab in mapped_slabs.items() if mapped_slab.numpy()[0] == _RETIRED]
    if not evicted_addresses:
        evicted_addresses = list(mapped_slabs)[:-_MAX_POOLED_SLABS]
    for evicted_address in evicted_addresses:
        del mapped_slabs[evicted_address]


def _unmap_slabs_after_exit(worker: BaseProcess, worker_pid: int) -> None:
    wait([worker.sentinel])
    _mapped_slabs_by_worker.pop(worker_pid, None)


def _compute_offsets(layout: BatchLayout) -> list[int]:
    """Return the aligned byte offset of each array in a slab, followed by the slab's size."""
    offsets = [_ALIGNMENT_BYTES]  # The first block contains the state byte.
    for shape, dtype in layout.values():
        block_count = math.ceil(math.prod(shape) * dtype.itemsize / _ALIGNMENT_BYTES)
        offsets.append(offsets[-1] + block_count * _ALIGNMENT_BYTES)
    return offsets


def _create_views(memory: np.ndarray, layout: BatchLayout) -> dict[str, np.ndarray]:
    return {
        name: np.ndarray(shape, dtype, memory, offset)
        for (name, (shape, dtype)), offset in zip(layout.items(), _compute_offsets(layout), strict=False)
    }
