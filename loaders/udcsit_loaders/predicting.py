"""Inference with any model on frames of any size, by padding them or by blending overlapping tiles."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_integers, validate_type
from udcsit_datasets.image import bayer
from udcsit_datasets.io.progress import iterate_with_progress
from udcsit_datasets.labels import LABELS, UNKNOWN_INDEX

from .batching.device import Device
from .eval_mode import find_referenced_modules, get_module, use_eval_mode
from .kernels import InvertibleDihedral
from .sampling.patch import compute_grid_offsets
from .symmetry import SYMMETRIES

type Model = Callable[..., Any]
type Adapter = Callable[[Any, Tensor], Any]


@dataclass(frozen=True)
class Predictor:
    """A model with the options for running it on full frames. Call it, or pass it to `evaluate`.

    The model runs in evaluation mode and without gradients. If it returns a list, a tuple or a dict, the entry with
    the input's size is its prediction.

    Args:
        model: A module or a function that takes (N, C, H, W) floats in 0..1. If it has a true `conditioned`
            attribute, or wraps such a module as `AveragedModel` does, it also receives the labels.
        multiple: Pad the height and width by reflection to a multiple of this, and crop the output. 1 pads nothing.
        square: Whether to also pad to a square.
        tile: Run the model on overlapping tiles of this side length, and blend them. By default, it receives the
            full frame.
        overlap: The overlap of adjacent tiles, in pixels. The default is `tile // 8`.
        tiles_at_once: The number of tiles per batch.
        adapter: A function that is called as `adapter(model, lq)` instead of `model(lq)`, for a model that takes
            other arguments.
        autocast: Whether to run in mixed precision. True selects the device's default dtype, or pass a dtype.
        device: The device that the input is moved to. The default is the device of the model's parameters.
        bayer_cell: The Bayer cell of the model's training data. A frame with another cell is converted to it, and
            the prediction is converted back.
        self_ensemble: Whether to average the predictions for the eight flips and rotations of the frame. The model
            receives each in the same Bayer cell, for which the planes may grow by one row and one column.

    Raises:
        UdcsitError: If a number is out of range, or `model` is a class or is not callable.

    Example:
        >>> predictor = Predictor(Restorer(), multiple=128, square=True)
        >>> predictor(torch.rand(4, 100, 70)).shape
        torch.Size([4, 100, 70])
    """

    model: Model
    _: KW_ONLY
    multiple: int = 32
    square: bool = False
    tile: int | None = None
    overlap: int | None = None
    tiles_at_once: int = 1
    adapter: Adapter | None = None
    autocast: bool | torch.dtype = False
    device: Device = None
    bayer_cell: Sequence[int] = ()
    self_ensemble: bool = False

    def __post_init__(self) -> None:
        validate_integers(1, multiple=self.multiple, tile=self.tile, tiles_at_once=self.tiles_at_once)
        validate_choice("self_ensemble", self.self_ensemble, (True, False))
        validate_type("autocast", self.autocast, bool | torch.dtype, "True, False or a dtype, such as torch.bfloat16")
        if isinstance(self.model, type) and self.adapter is None:
            raise UdcsitError(f"model must be an instance, such as {self.model.__name__}(), and not its class")
        if not callable(self.model) and self.adapter is None:
            raise UdcsitError(f"model must be a module or a function; got type {type(self.model).__name__}")
        if self.tile is not None and self.overlap is not None and not 0 <= self.overlap < self.tile:
            raise UdcsitError(f"overlap={self.overlap} is not valid; choose from 0 to {self.tile - 1}")
        if isinstance(self.model, torch.nn.parallel.DistributedDataParallel):
            # Ranks may process different numbers of frames, so they must not synchronize.
            object.__setattr__(self, "model", self.model.module)
        module = get_module(self.model)
        if self.device is None and module is not None:
            devices = (tensor.device for tensor in chain(module.parameters(), module.buffers()))
            object.__setattr__(self, "device", next(devices, None))

    def __call__(
        self,
        frame: Tensor | np.ndarray,
        *,
        labels: Mapping[str, Tensor] | None = None,
        bayer_cell: Sequence[int] = (),
        progress: bool = False,
    ) -> Tensor:
        """Restore a frame, or a batch of frames.

        Args:
            frame: (C, H, W) or (N, C, H, W) floats in 0..1.
            labels: For a conditioned model, the label indices by name, as in a batch. The batch itself is accepted.
            bayer_cell: The Bayer cell of `frame`, if it may differ from the model's. A `BayerImage` states its own.
            progress: Whether to show a progress bar for the tiles on stderr.

        Returns:
            The prediction, with the size and device of `frame`, in float32 or a wider dtype.

        Raises:
            UdcsitError: If `frame` is not floating-point, the output has no single entry of the input's size, or a
                self-ensemble gets four planes whose Bayer cell is unknown.
        """
        frame_cell = tuple(bayer_cell) or getattr(frame, "cell", None) or ()
        frame = self._convert_input(frame)
        is_batch = frame.ndim == 4
        frames = frame if is_batch else frame[None]
        labels = _select_labels(labels, len(frames)) if labels and _is_conditioned(self.model) else None
        conversion = _create_bayer_conversion(frame_cell, self.bayer_cell)
        if conversion is not None:
            frames = conversion.apply(frames)
        predict_frames = partial(self._predict_frames, labels=labels, progress=progress)
        with use_eval_mode(self.model, self.adapter):
            if self.self_ensemble:
                predictions = _predict_self_ensemble(predict_frames, frames, tuple(self.bayer_cell) or frame_cell)
            else:
                predictions = predict_frames(frames)
        if conversion is not None:
            predictions = conversion.invert(predictions)
        return predictions if is_batch else predictions[0]

    def _convert_input(self, frame: Tensor | np.ndarray) -> Tensor:
        """Validate `frame`, and return it as a plain tensor of a dtype that the model accepts."""
        frame = _convert_to_tensor(frame).as_subclass(Tensor)
        if frame.ndim not in (3, 4) or not frame.is_floating_point():
            raise UdcsitError(
                f"frame must be (C, H, W) or (N, C, H, W) floats in 0..1; got {tuple(frame.shape)} of {frame.dtype}"
            )
        if frame.dtype == torch.float64:  # Dividing an integer array gives float64.
            modules = find_referenced_modules(self.model)
            parameter_dtypes = {parameter.dtype for module in modules for parameter in module.parameters()}
            if parameter_dtypes and torch.float64 not in parameter_dtypes:
                return frame.float()
        return frame

    def _predict_frames(self, frames: Tensor, labels: Mapping[str, Tensor] | None, progress: bool) -> Tensor:
        """Run the model on full frames, or on their tiles."""
        predict_batch = partial(self._predict_with_padding, labels=labels)
        if self.tile is None:
            return predict_batch(frames)
        overlap = self.tile // 8 if self.overlap is None else self.overlap
        return _predict_tiles(predict_batch, frames, self.tile, overlap, self.tiles_at_once, progress)

    def _predict_with_padding(self, frames: Tensor, labels: Mapping[str, Tensor] | None) -> Tensor:
        """Pad `frames`, run the model, and crop its prediction to the original size."""
        height, width = frames.shape[-2:]
        lq = self._pad_frames(frames.to(self.device))
        autocast_dtype = self.autocast if isinstance(self.autocast, torch.dtype) else None
        try:
            with torch.autocast(lq.device.type, autocast_dtype) if self.autocast else nullcontext():
                outputs = self._call_model(lq, labels)
        except (RuntimeError, ValueError, AssertionError) as error:
            error.add_note(f"The input shape was {tuple(lq.shape)}. `multiple`, `square` and `tile` change that shape.")
            raise
        prediction = _select_prediction(outputs, lq)[..., :height, :width]
        return prediction.to(frames.device, torch.promote_types(prediction.dtype, torch.float32))

    def _pad_frames(self, frames: Tensor) -> Tensor:
        """Pad the bottom and right of `frames` by reflection, as `multiple` and `square` specify."""
        padded_size = [math.ceil(length / self.multiple) * self.multiple for length in frames.shape[-2:]]
        if self.square:
            padded_size = [max(padded_size)] * 2
        height, width = frames.shape[-2:]
        padded_height, padded_width = padded_size
        if (padded_height, padded_width) == (height, width):
            return frames
        # Only the margins are gathered, since that is several times slower than a copy.
        padded = frames.new_empty((*frames.shape[:-2], padded_height, padded_width))
        padded[..., :height, :width] = frames
        padded[..., :height, width:] = _select_margin(frames, -1, padded_width)
        padded[..., height:, :] = _select_margin(padded[..., :height, :], -2, padded_height)
        return padded

    def _call_model(self, lq: Tensor, labels: Mapping[str, Tensor] | None) -> Any:
        if self.adapter is not None:
            return self.adapter(self.model, lq)
        if not labels:
            return self.model(lq)
        # A batch of tiles contains every frame once per window.
        frame_count = len(next(iter(labels.values())))
        frame_indices = torch.arange(len(lq), device="cpu") % frame_count
        return self.model(lq, {name: values[frame_indices].to(lq.device) for name, values in labels.items()})


def predict_tiled(
    model: Model,
    frame: Tensor | np.ndarray,
    *,
    size: int = 512,
    overlap: int | None = None,
    batch_size: int = 1,
    multiple: int = 32,
    square: bool = False,
    adapter: Adapter | None = None,
    autocast: bool | torch.dtype = False,
    progress: bool = True,
) -> Tensor:
    """Run a model on overlapping tiles of a large frame, and blend them. See `Predictor` for how the model is run.

    Args:
        model: A module or a function that takes (N, C, H, W) floats in 0..1.
        frame: (C, H, W) or (N, C, H, W) floats in 0..1. Only its tiles are moved to the model's device.
        size: The side length of a tile. Along a shorter axis of `frame`, a tile spans that axis.
        overlap: The overlap of adjacent tiles, in pixels. The default is `size // 8`.
        batch_size: The number of tiles per call of the model.
        multiple: Pad each tile to a multiple of this, and crop the output.
        square: Whether to also pad each tile to a square.
        adapter: A function that is called as `adapter(model, lq)` instead of `model(lq)`.
        autocast: Whether to run in mixed precision. True selects the device's default dtype, or pass a dtype.
        progress: Whether to show a progress bar on stderr.

    Returns:
        The prediction, with the size and device of `frame`.

    Raises:
        UdcsitError: If a number is out of range, or the output has no single entry of the tile's size.

    Example:
        >>> predict_tiled(Restorer(), torch.rand(4, 300, 200), size=128).shape
        torch.Size([4, 300, 200])
    """
    validate_integers(1, size=size, batch_size=batch_size)
    predictor = Predictor(
        model,
        multiple=multiple,
        square=square,
        tile=size,
        overlap=overlap,
        tiles_at_once=batch_size,
        adapter=adapter,
        autocast=autocast,
    )
    return predictor(frame, progress=progress)


def tensors_in(outputs: Any) -> Iterator[Tensor]:
    """Yield every tensor in `outputs`, recursing into lists, tuples and the values of mappings."""
    if isinstance(outputs, Tensor):
        yield outputs
    elif isinstance(outputs, list | tuple | Mapping):
        children = outputs.values() if isinstance(outputs, Mapping) else outputs
        for child in children:
            yield from tensors_in(child)


def _convert_to_tensor(values: Any) -> Tensor:
    """Return a tensor unchanged, and other values as a tensor on the CPU, regardless of the default device."""
    return values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")


def _select_margin(frames: Tensor, axis: int, padded_length: int) -> Tensor:
    """Return the values that extend `axis` of `frames` to `padded_length` by reflection."""
    length = frames.shape[axis]
    indices = bayer.compute_reflection_indices(length, 0, padded_length - length)[length:]
    return frames.index_select(axis, torch.from_numpy(indices).to(frames.device))


def _is_conditioned(model: object) -> bool:
    """Return whether `model` takes labels, directly or as a wrapper that forwards its arguments to such a module."""
    module = get_module(model)
    if getattr(model, "conditioned", False) or getattr(module, "conditioned", False):
        return True
    if module is None or not any(map(_is_conditioned, module.children())):
        return False
    parameters = inspect.signature(module.forward).parameters.values()
    return any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)


def _select_labels(batch: Mapping[str, Any], frame_count: int) -> dict[str, Tensor]:
    """Return the labels and other per-frame tensors of a batch, sample or row, each with `frame_count` rows."""
    labels = {}
    for name, value in batch.items():
        if name in LABELS:
            label_indices = _convert_to_tensor(UNKNOWN_INDEX if value is None else value).long().flatten()
            if len(label_indices) not in (1, frame_count):
                raise UdcsitError(
                    f"labels[{name!r}] has {len(label_indices)} values, but there are {frame_count} frames; "
                    "pass one value, or one per frame"
                )
            labels[name] = label_indices.expand(frame_count)
        elif torch.is_tensor(value) and value.ndim in (1, 2) and len(value) == frame_count:
            labels[name] = value
    return labels


def _create_bayer_conversion(frame_cell: Sequence[int], model_cell: Sequence[int]) -> bayer.BayerCellConversion | None:
    """Return the conversion from `frame_cell` to `model_cell`, or None if they are equal or either is empty."""
    source_cell = tuple(map(int, frame_cell))
    target_cell = tuple(map(int, model_cell))
    if not source_cell or not target_cell or source_cell == target_cell:
        return None
    return bayer.BayerCellConversion(source_cell, target_cell)


def _select_prediction(outputs: Any, lq: Tensor) -> Tensor:
    """Return the only 4-D tensor in `outputs` with the shape of `lq`, or else with its height and width."""
    tensors = list(tensors_in(outputs))
    candidates = [tensor for tensor in tensors if tensor.shape == lq.shape]
    if not candidates:
        candidates = [tensor for tensor in tensors if tensor.ndim == 4 and tensor.shape[-2:] == lq.shape[-2:]]
    if len(candidates) == 1:
        return candidates[0]
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
    description = shapes if tensors else f"type {type(outputs).__name__}"
    advice = "selects it, such as adapter=lambda model, lq: model(lq)[0]" if len(tensors) > 1 else "returns one"
    raise UdcsitError(
        f"for an input of shape {tuple(lq.shape)} the model returned {description}, but exactly one 4-D tensor must "
        f"have the input's height and width. Give an adapter that {advice}"
    )


def _predict_self_ensemble(predict_frames: Callable[[Tensor], Tensor], frames: Tensor, cell: Sequence[int]) -> Tensor:
    """Return the mean of the predictions for the eight symmetries of (N, C, H, W) `frames`, whose cell is `cell`."""
    if frames.shape[1] == 4 and not cell:
        raise UdcsitError(
            "self_ensemble=True needs the Bayer cell of four planes; pass bayer_cell=row['bayer_cell'], "
            f"which is {bayer.UDCSIT_CELL} for UDC-SIT"
        )
    mean = None
    for count, symmetry in enumerate(SYMMETRIES, start=1):
        transform = InvertibleDihedral(cell, *symmetry)
        prediction = transform.invert(predict_frames(transform.apply(frames)))
        # A running mean is exact where the predictions are equal. The copy is because a model may reuse its output.
        mean = prediction.clone() if mean is None else mean.lerp_(prediction, 1 / count)
    assert mean is not None
    return mean


def _predict_tiles(
    predict_batch: Callable[[Tensor], Tensor],
    frames: Tensor,
    tile_size: int,
    overlap: int,
    tiles_per_batch: int,
    progress: bool,
) -> Tensor:
    """Apply `predict_batch` to overlapping tiles of (N, C, H, W) `frames`, and blend the overlaps linearly."""
    frame_count, _, height, width = frames.shape
    tile_height = min(tile_size, height)
    tile_width = min(tile_size, width)
    stride = tile_size - overlap
    windows = [
        (..., slice(top, top + tile_height), slice(left, left + tile_width))
        for top in compute_grid_offsets(height, tile_height, stride)
        for left in compute_grid_offsets(width, tile_width, stride)
    ]
    row_weights = _compute_blend_weights(tile_height, overlap, frames.device)
    column_weights = _compute_blend_weights(tile_width, overlap, frames.device)
    tile_weights = torch.outer(row_weights, column_weights)
    weight_sums = tile_weights.new_zeros((height, width))
    blended = None
    batch_starts = range(0, len(windows), tiles_per_batch)
    for start in iterate_with_progress(batch_starts, "Tiles", len(batch_starts), progress, transient=True):
        batch_windows = windows[start : start + tiles_per_batch]
        outputs = predict_batch(torch.cat([frames[window] for window in batch_windows]))
        if blended is None:
            blended = outputs.new_zeros((frame_count, outputs.shape[1], height, width))
        for window, output in zip(batch_windows, outputs.split(frame_count), strict=True):
            # A running mean is exact where overlapping tiles have equal values.
            weight_sums[window] += tile_weights
            blended[window] += (output - blended[window]) * (tile_weights / weight_sums[window])
    assert blended is not None
    return blended


def _compute_blend_weights(length: int, overlap: int, device: torch.device) -> Tensor:
    """Return `length` weights that rise linearly to 1 over the `overlap` pixels at each end."""
    indices = torch.arange(length, dtype=torch.float32, device=device)
    edge_distances = torch.minimum(indices, indices.flip(0)) + 1
    return (edge_distances / (overlap + 1)).clamp(max=1)
