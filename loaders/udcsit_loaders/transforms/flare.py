"""An augmentation that adds a lamp, and the flare that a calibrated display gives it, to real patches."""

import math
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_integers
from udcsit_datasets.format.schema import MAP_COLUMNS
from udcsit_datasets.labels import FLARES

from ..sampling.coverage import ADDED_COVERAGE_KEY, COVERAGE_KEYS, add_coverage

if TYPE_CHECKING:
    from udcsit_datasets.image.display import DisplayModel

_MAX_NORMALIZED_VALUE = 4
"""Frames in 0..1 stay below this value even with added noise, and raw values do not."""


class RandomFlare(torch.nn.Module):
    """A transform that adds a lamp to `gt` and `lq`, and its flare to `lq`, in linear light.

    The lamp has a random shape and energy, and may lie outside the patch, so that only its flare is seen. The maps and
    the `*_cover` entries include the new flare, and the labels still describe the stored pair.

    Use it as a loader's `transform`, where it is seeded by the patch, or call it on a batch. It computes on the CPU.
    Put it before any flip, so that the added flare has the same orientation as the real flare.

    Args:
        display: A file from `udcsit calibrate`, or a `DisplayModel`.
        types: The flare to add: any of "glare", "shimmer" and "streak". By default, all three.
        p: The probability that a patch gets a lamp.
        energy: A factor on the lamps' energy, whose distribution is otherwise the calibrated one.
        frame_length: The longer side of the frames that the patches are from, in px. By default, that of the
            calibrated frames.

    Raises:
        UdcsitError: If `display` cannot be read, an argument is invalid, or a call's frames are not in 0..1.

    Example:
        >>> loader = patch_loader("udcsit", size=64, transform=transforms.RandomFlare("display.npz", types=["streak"]))
    """

    def __init__(
        self,
        display: "str | os.PathLike[str] | DisplayModel",
        types: Iterable[str] | None = None,
        p: float = 0.5,
        energy: float = 1.0,
        frame_length: int | None = None,
    ) -> None:
        from udcsit_datasets.image.display import DisplayModel
        from udcsit_datasets.image.lamp_flare import FlareRenderer

        super().__init__()
        self.types = FLARES if types is None else (types,) if isinstance(types, str) else tuple(types)
        if not self.types:
            raise UdcsitError(f"types is empty; pass at least one of {', '.join(FLARES)}")
        for flare_type in self.types:
            validate_choice("types", flare_type, FLARES)
        if not 0 <= p <= 1:
            raise UdcsitError(f"p={p} is not valid; it must be from 0 to 1")
        if not 0 < energy < math.inf:
            raise UdcsitError(f"energy={energy} is not valid; it must be a finite number above 0")
        validate_integers(16, frame_length=frame_length)
        self.p = p
        if not isinstance(display, DisplayModel):
            display = DisplayModel.from_file(display)
        self._renderer = FlareRenderer(display, self.types, frame_length or display.frame_length, energy)

    def forward(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of a sample or a batch, with flare."""
        _validate_frames(sample)
        is_batch = sample["lq"].ndim == 4
        patch_count = len(sample["lq"]) if is_batch else 1
        is_selected = torch.rand(patch_count, device="cpu") < self.p
        seeds = torch.randint(2**62, (patch_count,), device="cpu").tolist()
        output = dict(sample)
        if not is_selected.any():
            return output

        names = [name for name in ("lq", "gt", *MAP_COLUMNS) if name in sample]
        arrays = {name: _copy_to_array(sample[name], patch_count) for name in names}
        added_coverage = np.zeros((len(MAP_COLUMNS), patch_count), np.float32)
        for index in is_selected.nonzero().ravel().tolist():
            patch = {name: array[index] for name, array in arrays.items()}
            added_coverage[:, index] = self._add_lamp(patch, np.random.default_rng(seeds[index]))
        for name, array in arrays.items():
            values = sample[name]
            output[name] = torch.from_numpy(array).view(values.shape).to(values).as_subclass(type(values))

        if not is_batch and COVERAGE_KEYS[0] not in sample:
            earlier_coverage = np.array(sample.get(ADDED_COVERAGE_KEY, 0), np.float32)
            output[ADDED_COVERAGE_KEY] = tuple(add_coverage(earlier_coverage, added_coverage[:, 0]).tolist())
        for name, fractions in zip(COVERAGE_KEYS, added_coverage, strict=True):
            if name in sample:
                output[name] = add_coverage(sample[name], sample[name].new_tensor(fractions).view_as(sample[name]))
        return output

    def _add_lamp(self, patch: dict[str, np.ndarray], rng: np.random.Generator) -> list[float]:
        """Modify one patch's arrays. Return, for each map, the fraction of its uncovered area that is now covered."""
        added_maps = self._renderer.add_lamp(patch["lq"], patch.get("gt"), rng)
        added_coverage = []
        for name in MAP_COLUMNS:
            added_map = added_maps[name]
            if name not in patch:
                added_coverage.append(added_map.mean())
                continue
            previous_coverage = patch[name].mean()
            np.maximum(patch[name], added_map, out=patch[name])
            added_coverage.append((patch[name].mean() - previous_coverage) / max(1 - previous_coverage, 1e-6))
        return added_coverage


def _validate_frames(sample: Mapping[str, Any]) -> None:
    """Raise UdcsitError unless `sample` has frames in 0..1."""
    if not isinstance(sample, Mapping) or not torch.is_tensor(sample.get("lq")) or sample["lq"].ndim not in (3, 4):
        raise UdcsitError(
            'RandomFlare takes a dict whose "lq" is a (C, H, W) or (N, C, H, W) tensor, as a loader gives'
        )
    lq = sample["lq"].as_subclass(Tensor)
    if not lq.is_floating_point() or lq.max() > _MAX_NORMALIZED_VALUE:
        raise UdcsitError("RandomFlare got raw values, and needs frames in 0..1; create the loader without raw=True")


def _copy_to_array(values: Tensor, patch_count: int) -> np.ndarray:
    """Copy a frame or a map, or a batch of them, to a float32 array of the shape (patch_count, C, H, W)."""
    copy = values.as_subclass(Tensor).detach().to("cpu", torch.float32, copy=True).contiguous()
    return copy.view(patch_count, -1, *copy.shape[-2:]).numpy()
