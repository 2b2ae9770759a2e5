"""Kernels that make torchvision's geometric transforms correct for Bayer planes. Importing the module registers them.

A flipped mosaic has a different Bayer cell, so it is shifted by one photosite to restore the original one. The row or
column that this leaves empty is filled by reflection. The other transforms resample: each plane is interpolated to the
mosaic's resolution, transformed there, and sampled at its own photosites.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad
from torchvision.transforms.v2 import functional

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.image import bayer

from .symmetry import IDENTITY, Symmetry, compute_plane_sources
from .tensors import BayerImage


def apply_symmetry[Image: Tensor](image: Image, symmetry: Symmetry) -> Image:
    """Transpose and flip (..., H, W) values. A `BayerImage` keeps its Bayer cell."""
    values = image.as_subclass(Tensor)
    if symmetry.transpose:
        values = _transpose_planes(values)
    if axes := [axis for axis, is_flipped in ((-2, symmetry.vertical), (-1, symmetry.horizontal)) if is_flipped]:
        values = _flip_axes(values, axes)
    if isinstance(image, BayerImage) and symmetry != IDENTITY:
        values = _restore_bayer_cell(values, _get_bayer_cell(image), symmetry)
    return values.as_subclass(type(image))


class InvertibleDihedral:
    """One of the eight symmetries of a square, with an exact inverse, as test-time augmentation needs.

    `dihedral` keeps the size of Bayer planes, so it discards a row or a column of photosites and cannot be undone. This
    transform pads the mosaic by reflection instead. The planes keep their Bayer cell, and may grow by one row and one
    column, which `invert` removes.

    Args:
        cell: The frames' Bayer cell, which is a row's `bayer_cell`. It is empty for RGB and grayscale frames.
        transpose: Whether to swap rows and columns, which is done before the flips.
        vertical: Whether to flip top and bottom.
        horizontal: Whether to flip left and right.

    Raises:
        UdcsitError: If `cell` is neither empty nor a Bayer cell, or if frames with a Bayer cell lack four planes.

    Example:
        >>> frame = torch.rand(4, 6, 8)
        >>> rotation = transforms.InvertibleDihedral((0, 2, 1, 3), transpose=True, vertical=True)
        >>> torch.equal(rotation.invert(rotation.apply(frame)), frame)
        True
    """

    def __init__(
        self, cell: Iterable[int], transpose: bool = False, vertical: bool = False, horizontal: bool = False
    ) -> None:
        self._symmetry = Symmetry(transpose, vertical, horizontal)
        cell = tuple(cell)
        self._plane_sources = compute_plane_sources(bayer.validate_cell(cell), self._symmetry) if cell else []
        self._row_padding = any(dy for _, dy, _ in self._plane_sources)
        self._column_padding = any(dx for _, _, dx in self._plane_sources)

    def apply[Image: Tensor](self, frames: Image) -> Image:
        """Return a transformed copy of (..., C, H, W) `frames`."""
        self._validate_plane_count(frames)
        values = apply_symmetry(frames.as_subclass(Tensor), self._symmetry)
        if not self._plane_sources:
            return values.clone().as_subclass(type(frames))
        padded_planes = []
        for source_plane, dy, dx in self._plane_sources:
            plane = values[..., source_plane, :, :]
            if self._row_padding:
                plane = _repeat_edge(plane, -2, at_end=bool(dy))
            if self._column_padding:
                plane = _repeat_edge(plane, -1, at_end=bool(dx))
            padded_planes.append(plane)
        return torch.stack(padded_planes, dim=-3).as_subclass(type(frames))

    def invert[Image: Tensor](self, frames: Image) -> Image:
        """Undo `apply`, on its result or on a model's output of the same shape."""
        self._validate_plane_count(frames)
        values = frames.as_subclass(Tensor)
        if self._plane_sources:
            height = values.shape[-2] - self._row_padding
            width = values.shape[-1] - self._column_padding
            planes_by_source = {}
            for plane, (source_plane, dy, dx) in zip(values.unbind(-3), self._plane_sources, strict=True):
                top = self._row_padding - dy
                left = self._column_padding - dx
                planes_by_source[source_plane] = plane[..., top : top + height, left : left + width]
            values = torch.stack([planes_by_source[index] for index in range(4)], dim=-3)
        return apply_symmetry(values, self._symmetry.invert()).as_subclass(type(frames))

    def _validate_plane_count(self, frames: Tensor) -> None:
        if self._plane_sources and frames.shape[-3:-2] != (4,):
            raise UdcsitError(f"frames with a Bayer cell must have the shape (..., 4, H, W); got {tuple(frames.shape)}")


def _repeat_edge(plane: Tensor, axis: int, at_end: bool) -> Tensor:
    """Repeat the first or the last entry of `axis`. For a plane, this equals reflecting the mosaic by one photosite."""
    edge = plane.narrow(axis, -1 if at_end else 0, 1)
    return torch.cat([plane, edge] if at_end else [edge, plane], dim=axis)


def _get_bayer_cell(image: BayerImage) -> bayer.BayerCell:
    if image.cell is None:
        raise UdcsitError(
            "the samples of this batch differ in bayer_cell, so no single flip, rotation or resize is correct for "
            "all of them; pass the transform to the loader as `transform`"
        )
    return image.cell


def _flip_axes(values: Tensor, axes: list[int]) -> Tensor:
    if values.dtype == torch.uint16:  # torch cannot flip uint16, and int16 has the same size.
        return values.view(torch.int16).flip(axes).view(torch.uint16)
    return values.flip(axes)


def _transpose_planes(values: Tensor) -> Tensor:
    """Return a contiguous copy of `values` with the last two axes swapped."""
    if not values.is_cpu or values.requires_grad:
        return values.transpose(-1, -2).contiguous()
    *batch_shape, height, width = values.shape
    output = values.new_empty((*batch_shape, width, height))
    # On the CPU, torch has a fast transposing copy only for matrices.
    for source, target in zip(values.reshape(-1, height, width), output.view(-1, width, height), strict=True):
        target.copy_(source.T)
    return output


def _restore_bayer_cell(planes: Tensor, cell: bayer.BayerCell, symmetry: Symmetry) -> Tensor:
    """Reorder and shift `planes`, to which `symmetry` has been applied, so that they have `cell` again."""
    shifted_planes = []
    for source_plane, dy, dx in compute_plane_sources(cell, symmetry):
        plane = planes[..., source_plane, :, :]
        if dy:
            plane = torch.cat([plane[..., 1:, :], plane[..., -1:, :]], dim=-2)
        if dx:
            plane = torch.cat([plane[..., 1:], plane[..., -1:]], dim=-1)
        shifted_planes.append(plane)
    return torch.stack(shifted_planes, dim=-3)


def _resample_planes(image: BayerImage, transform: Callable[[Tensor], Tensor]) -> BayerImage:
    """Apply `transform`, whose lengths are in photosites, to the planes at the mosaic's resolution."""
    offsets = bayer.get_plane_offsets(_get_bayer_cell(image))
    *batch_shape, _, height, width = image.shape
    planes = image.as_subclass(Tensor).reshape(-1, 4, height, width)
    planes = planes.to(torch.float64 if planes.dtype == torch.float64 else torch.float32)
    upsampled = interpolate(planes, (2 * height - 1, 2 * width - 1), mode="bilinear", align_corners=True)
    aligned = [pad(upsampled[:, [index]], (x, 1 - x, y, 1 - y), "replicate") for index, (y, x) in enumerate(offsets)]
    transformed = transform(torch.cat(aligned, dim=1))
    output = torch.stack([transformed[:, index, y::2, x::2] for index, (y, x) in enumerate(offsets)], dim=1)
    if not image.is_floating_point():
        output = output.round().clamp(0, torch.iinfo(image.dtype).max)
    return output.to(image.dtype).reshape(*batch_shape, *output.shape[1:]).as_subclass(type(image))


def _compute_mosaic_size(image: BayerImage, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[int]:
    """Return twice the output size of torchvision's `function` for one plane, which is also its size for the maps."""
    empty_batch = torch.empty(0, 1, *image.shape[-2:])
    plane_size = function(empty_batch, *args, **kwargs).shape[-2:]
    return [2 * length for length in plane_size]


def _to_photosites(lengths: Sequence[Any] | None) -> Any:
    return None if lengths is None else (2 * torch.tensor(lengths)).tolist()


@functional.register_kernel(functional.horizontal_flip, BayerImage)
def _apply_horizontal_flip(image: BayerImage) -> BayerImage:
    return apply_symmetry(image, Symmetry(horizontal=True))


@functional.register_kernel(functional.vertical_flip, BayerImage)
def _apply_vertical_flip(image: BayerImage) -> BayerImage:
    return apply_symmetry(image, Symmetry(vertical=True))


@functional.register_kernel(functional.ten_crop, BayerImage)
def _apply_ten_crop(image: BayerImage, size: list[int], vertical_flip: bool = False) -> tuple[Tensor, ...]:
    flipped = _apply_vertical_flip(image) if vertical_flip else _apply_horizontal_flip(image)
    return (*functional.five_crop(image, size), *functional.five_crop(flipped, size))


@functional.register_kernel(functional.resize, BayerImage)
def _apply_resize(image: BayerImage, size: list[int] | None, max_size: int | None = None, **options: Any) -> BayerImage:
    mosaic_size = _compute_mosaic_size(image, functional.resize, size, max_size=max_size)
    return _resample_planes(image, lambda mosaic: functional.resize(mosaic, mosaic_size, **options))


@functional.register_kernel(functional.resized_crop, BayerImage)
def _apply_resized_crop(image: BayerImage, top: int, left: int, height: int, width: int, **options: Any) -> BayerImage:
    return _apply_resize(functional.crop(image, top, left, height, width), **options)


@functional.register_kernel(functional.rotate, BayerImage)
def _apply_rotation(
    image: BayerImage, angle: float, expand: bool = False, center: list[float] | None = None, **options: Any
) -> BayerImage:
    mosaic_size = _compute_mosaic_size(image, functional.rotate, angle, expand=expand, center=center)

    def rotate_mosaic(mosaic: Tensor) -> Tensor:
        rotated = functional.rotate(mosaic, angle, expand=expand, center=_to_photosites(center), **options)
        return functional.center_crop(rotated, mosaic_size)

    return _resample_planes(image, rotate_mosaic)


@functional.register_kernel(functional.affine, BayerImage)
def _apply_affine(
    image: BayerImage, translate: list[float], center: list[float] | None = None, **options: Any
) -> BayerImage:
    options |= {"translate": _to_photosites(translate), "center": _to_photosites(center)}
    return _resample_planes(image, lambda mosaic: functional.affine(mosaic, **options))


@functional.register_kernel(functional.perspective, BayerImage)
def _apply_perspective(
    image: BayerImage,
    startpoints: list[list[int]] | None,
    endpoints: list[list[int]] | None,
    coefficients: list[float] | None = None,
    **options: Any,
) -> BayerImage:
    if coefficients is not None:
        a, b, c, d, e, f, g, h = coefficients
        options["coefficients"] = [a, b, 2 * c, d, e, 2 * f, g / 2, h / 2]
    options |= {"startpoints": _to_photosites(startpoints), "endpoints": _to_photosites(endpoints)}
    return _resample_planes(image, lambda mosaic: functional.perspective(mosaic, **options))


@functional.register_kernel(functional.elastic, BayerImage)
def _apply_elastic(image: BayerImage, displacement: Tensor, **options: Any) -> BayerImage:
    upsampled = interpolate(displacement.permute(0, 3, 1, 2), scale_factor=2, mode="bilinear")
    mosaic_displacement = upsampled.permute(0, 2, 3, 1)
    return _resample_planes(image, lambda mosaic: functional.elastic(mosaic, mosaic_displacement, **options))
