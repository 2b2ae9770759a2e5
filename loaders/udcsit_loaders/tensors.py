"""The tensor types of a batch, which make torchvision's v2 transforms apply to its frames and maps together.

Saved batches refer to these classes by module and name, so neither may change.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchvision import tv_tensors

from udcsit_datasets.format.schema import MAP_COLUMNS
from udcsit_datasets.image import bayer

_DEVICE_METHODS = ("to", "cpu", "cuda", "pin_memory")
_DTYPE_METHODS = ("float", "double", "half", "bfloat16", "type", "type_as")
_COPY_METHODS = ("contiguous", "clone", "detach", "requires_grad_")
_OPERATOR_METHODS = tuple(
    f"__{prefix}{name}__" for name in ("add", "sub", "mul", "truediv", "pow") for prefix in ("", "r", "i")
)
_RESHAPING_FUNCTIONS = frozenset([Tensor.__getitem__, Tensor.unsqueeze, torch.stack, torch.cat])
_TYPE_PRESERVING_FUNCTIONS = frozenset(
    [
        *_RESHAPING_FUNCTIONS,
        *(getattr(Tensor, name) for name in (*_DEVICE_METHODS, *_DTYPE_METHODS, *_COPY_METHODS, *_OPERATOR_METHODS)),
        torch.poisson,
        torch.normal,
    ]
)


class _BatchTensor(tv_tensors.TVTensor):
    """A tensor that keeps its type through conversions, pointwise operations, cropping and batching.

    It can be combined with a tensor of any other type.
    """

    # `torch.compile` cannot trace the properties with which torchvision overrides these.
    shape = Tensor.shape
    ndim = Tensor.ndim
    device = Tensor.device
    dtype = Tensor.dtype

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Iterable[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            output = func(*args, **(kwargs or {}))
            if torch.compiler.is_compiling() or not isinstance(output, Tensor) or not _is_type_preserving(func):
                return output
            output_type = _infer_output_type(func, args, output)
            return output if output_type in (None, type(output)) else output.as_subclass(output_type)


class Frame(_BatchTensor, tv_tensors.Image):
    """(..., C, H, W) values of an RGB or grayscale frame."""


class PixelMap(_BatchTensor, tv_tensors.Mask):
    """(..., H, W) values that geometric transforms apply to, and that color transforms leave unchanged."""


class BayerImage(Frame):
    """(..., 4, H, W) Bayer planes, which torchvision's geometric transforms treat as a mosaic.

    A loader's frames have this type, and `bayer_image` converts any tensor to it.
    """

    cell: ClassVar[bayer.BayerCell | None] = None
    """The Bayer cell, or None if the samples differ in it. A class attribute survives transforms."""


_BAYER_TYPES: dict[bayer.BayerCell, type[Frame]] = {
    cell: type("BayerImage" + "".join(map(str, cell)), (BayerImage,), {"cell": cell, "__module__": __name__})
    for cell in bayer.BAYER_CELLS
}
# pickle looks a class up by name in its module, and `torch.load` accepts only registered classes.
globals().update({frame_type.__name__: frame_type for frame_type in _BAYER_TYPES.values()})
torch.serialization.add_safe_globals([Frame, PixelMap, BayerImage, *_BAYER_TYPES.values()])


def get_frame_type(cells: Iterable[Iterable[int]]) -> type[Frame]:
    """Return the type of a tensor whose samples have these Bayer cells. The cell of an RGB frame is empty."""
    distinct_cells = set(map(tuple, cells))
    if len(distinct_cells) > 1:
        return BayerImage
    cell = distinct_cells.pop()
    return _BAYER_TYPES[bayer.validate_cell(cell)] if cell else Frame


def get_tensor_types(frame_type: type[Frame]) -> dict[str, type[Tensor]]:
    """Return the tensor type of each batch key that geometric transforms must apply to."""
    return dict.fromkeys(("lq", "gt"), frame_type) | dict.fromkeys(("mask", *MAP_COLUMNS), PixelMap)


@lru_cache(maxsize=1024)
def _is_type_preserving(function: Callable[..., Any]) -> bool:
    """Return whether `function` maps a frame to a frame. torchvision's transforms would skip an untyped result."""
    if function in _TYPE_PRESERVING_FUNCTIONS:
        return True
    operator_name = getattr(function, "__name__", "").strip("_")
    operator = getattr(torch.ops.aten, operator_name, None) if operator_name else None
    if operator is None or not hasattr(operator, "overloads"):
        return False
    return any(torch.Tag.pointwise in getattr(operator, overload).tags for overload in operator.overloads())


def _infer_output_type(function: Callable[..., Any], args: Sequence[Any], output: Tensor) -> type[Tensor] | None:
    """Return the frame type or map type that `output` inherits from `args`, or None if it is a plain tensor."""
    operands = args
    if function in (torch.stack, torch.cat):
        operands = args[0] if args and len(set(map(type, args[0]))) == 1 else ()
    elif function in (Tensor.to, Tensor.type_as):
        operands = args[:1]  # The other tensor supplies only a dtype and a device.
    elif function is Tensor.__getitem__:
        operands = args[:1] if _is_crop_or_selection(args[1], args[0].ndim) else ()
    typed_operands = [operand for operand in operands if isinstance(operand, _BatchTensor)]
    if not typed_operands:
        return None
    if frames := [operand for operand in typed_operands if isinstance(operand, tv_tensors.Image)]:
        has_same_channels = output.shape[-3:-2] == frames[0].shape[-3:-2]
        return type(frames[0]) if has_same_channels else None
    # A map that is broadcast over a plain frame, such as a model's output, is no longer a map.
    is_map = output.shape == typed_operands[0].shape or function in _RESHAPING_FUNCTIONS
    return PixelMap if is_map and output.ndim >= 2 else None


def _is_crop_or_selection(index: Any, ndim: int) -> bool:
    """Return whether `index` only selects samples and contiguous ranges, which preserves the Bayer cell."""
    axis_indices = index if isinstance(index, tuple) else (index,)
    if ndim > 3:
        axis_indices = axis_indices[1:]  # Any index is valid on the batch axis.
    return all(
        axis_index is None or axis_index is Ellipsis or (isinstance(axis_index, slice) and axis_index.step in (None, 1))
        for axis_index in axis_indices
    )
