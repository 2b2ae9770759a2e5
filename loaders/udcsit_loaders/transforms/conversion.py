"""Conversion of plain tensors to the types that torchvision's v2 transforms dispatch on."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torchvision import tv_tensors

from udcsit_datasets.image import bayer

from ..tensors import get_frame_type, get_tensor_types


def bayer_image(planes: torch.Tensor, cell: Iterable[int] | None = None) -> tv_tensors.Image:
    """Convert a tensor to a `BayerImage`, so that transforms preserve its Bayer cell.

    A loader's frames already have this type.

    Args:
        planes: (..., 4, H, W) Bayer planes.
        cell: The row's `bayer_cell`. It is required unless `planes` is already a `BayerImage`.

    Returns:
        A view of the same values.

    Raises:
        UdcsitError: If `cell` is unknown or is not a Bayer cell.

    Example:
        >>> isinstance(transforms.bayer_image(torch.rand(4, 8, 8), (0, 2, 1, 3)), transforms.BayerImage)
        True
    """
    if cell is None:
        cell = bayer.validate_cell(getattr(planes, "cell", None))
    return planes.as_subclass(get_frame_type([map(int, cell)]))


def marked(batch: Mapping[str, Any], cell: Iterable[int]) -> dict[str, Any]:
    """Convert the plain tensors or arrays of a dict to the tensor types that torchvision's v2 transforms dispatch on.

    Given several plain tensors, a v2 transform changes only the first: `lq`, but not `gt`. A loader's batches already
    have these types.

    Args:
        batch: A batch or a sample, with a loader's keys.
        cell: Its Bayer cell, which is `loader.dataset.encoding.bayer_cell`.

    Returns:
        A dict of the same values. A transform applies to its frames, maps and mask together, and preserves `cell`.

    Raises:
        UdcsitError: If `cell` is neither empty nor a Bayer cell.

    Example:
        >>> batch = transforms.marked({"lq": torch.rand(4, 8, 8), "gt": torch.rand(4, 8, 8)}, (0, 2, 1, 3))
        >>> transforms.RandomDihedral()(batch)["gt"].shape
        torch.Size([4, 8, 8])
    """
    tensor_types = get_tensor_types(get_frame_type([map(int, cell)]))
    typed_batch = dict(batch)
    for name in tensor_types.keys() & batch:
        typed_batch[name] = torch.as_tensor(batch[name]).as_subclass(tensor_types[name])
    return typed_batch
