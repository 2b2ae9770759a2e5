"""The settings that determine a dataset's pixels, with their defaults and their validation."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any, Self

import numpy as np

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_minimum

from ..alignment.defaults import DEFAULT_LOSS_WEIGHTS, DEFAULT_MAX_SHIFT
from ..sources.readers.dispatch import ReadOptions

_AUTO_RESET_SETTINGS = ("crop", "white_level", "black_level", "planes")
"""The settings that the value "auto" resets to None."""


@dataclass(frozen=True)
class Settings(ReadOptions):
    """The read options and the alignment options of an origin. `build` documents those that a user can pass.

    The manifest stores the fields by name, and job keys hash the `repr`, so the names and their order are fixed.
    """

    align: str = "auto"
    crop: tuple[int, int] | None = None
    max_shift: int = DEFAULT_MAX_SHIFT
    warp: str = "none"
    weights: tuple[float, float, float] = DEFAULT_LOSS_WEIGHTS
    max_rotation: float = 0.0
    needs_shifts: bool = False
    """Whether `align="auto"` must shift and crop the frames. The build detects this; it is not an option."""

    def __post_init__(self) -> None:
        set_field = partial(object.__setattr__, self)
        set_field("weights", tuple(map(float, self.weights)))
        set_field("max_rotation", float(self.max_rotation))
        if self.crop is not None:
            if np.shape(self.crop) != (2,):
                raise UdcsitError(f"crop={self.crop!r} is not valid; pass (height, width)")
            set_field("crop", tuple(map(int, self.crop)))
        if not self.is_automatic:
            set_field("needs_shifts", False)
        super().__post_init__()

        validate_choice("align", self.align, ("auto", "none", "dft", "paper"))
        validate_choice("warp", self.warp, ("none", "rigid", "homography"))
        validate_minimum(0, max_shift=self.max_shift, max_rotation=self.max_rotation)
        if self.crop:
            validate_minimum(1, crop=min(self.crop))
        if self.warp != "none" and self.align == "none":
            raise UdcsitError(f"--warp {self.warp} requires alignment; omit --align none")
        if self.max_rotation and not _supports_rotation_search(self.align, self.warp):
            raise UdcsitError(f"--max-rotation {self.max_rotation:g} requires --align paper --warp rigid")

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Create the settings from those of an origin in the manifest. Keys that are not fields are ignored."""
        return cls(**{name: value for name, value in record.items() if name in SETTING_NAMES})

    @property
    def is_automatic(self) -> bool:
        """Whether the build decides if the frames are shifted and cropped, since no setting requires either."""
        return self.align == "auto" and not self.crop and self.warp == "none"

    def apply_explicit_settings(self, explicit_settings: Mapping[str, Any]) -> Self:
        """Return a copy with `explicit_settings` applied. Any other setting that conflicts with them is reset."""
        values = asdict(self)
        for name, value in explicit_settings.items():
            is_reset = name in _AUTO_RESET_SETTINGS and isinstance(value, str) and value == "auto"
            values[name] = None if is_reset else value
        if values["align"] == "none" and values["warp"] != "none":
            if "warp" not in explicit_settings:
                values["warp"] = "none"
            if "align" not in explicit_settings:
                values["align"] = "auto"
        if "max_rotation" not in explicit_settings and not _supports_rotation_search(values["align"], values["warp"]):
            values["max_rotation"] = 0.0
        return replace(self, **values)


SETTING_NAMES = frozenset(field.name for field in fields(Settings))
"""`build` passes each of its parameters that has one of these names to the pipeline as a setting."""


def _supports_rotation_search(align: str, warp: str) -> bool:
    return align == "paper" and warp == "rigid"
