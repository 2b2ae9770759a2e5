"""The result type of the alignment methods, and the construction of rigid homographies."""

import math
from dataclasses import dataclass, field

import numpy as np

WARNING_CONFIDENCE_THRESHOLD = 0.8
"""The minimum confidence of a result that has no alignment warning (`Alignment.doubt`)."""


@dataclass(frozen=True)
class Alignment:
    """The result of `align`.

    Attributes:
        shift: The (dy, dx), in px, such that `lq[:, y + dy, x + dx]` corresponds to `gt[:, y, x]` at the frame's
            center.
        confidence: From 0 to 1. Below 0.5, the frames do not match.
        reason: The cause of an alignment failure, or None if the alignment succeeded.
        rotation: In degrees. It is positive if the input is rotated clockwise, with row 0 displayed at the top.
        scale: The ratio of the scene's size in the input to its size in the GT.
        homography: The 3×3 matrix that maps (x, y, 1) in the GT to the input, in OpenCV's convention. It includes any
            scale and tilt.
        shape: The frames' (H, W).
        scatter: The misalignment that no homography explains, such as parallax, in px.
        doubt: The alignment warning: why a result that is `ok` may still be wrong, or None. A result with a warning
            has a confidence below 0.8.
    """

    shift: tuple[float, float]
    confidence: float
    reason: str | None
    rotation: float
    scale: float
    homography: np.ndarray = field(repr=False, compare=False)
    shape: tuple[int, int] = field(repr=False)
    scatter: float = field(default=0.0, repr=False)
    doubt: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the frames match, with a shift of at most `max_shift`."""
        return self.reason is None

    @property
    def whole_shift(self) -> tuple[int, int]:
        """The shift (dy, dx), rounded to integers."""
        return round(self.shift[0]), round(self.shift[1])

    @property
    def residual(self) -> float:
        """The root mean square over the frame of the misalignment that remains after `whole_shift`, in px."""
        return self.compute_residual(self.whole_shift)

    def compute_residual(self, shift: tuple[int, int], crop: tuple[int, int] | None = None) -> float:
        """Compute the root mean square misalignment, in px, after the input's crop is offset by `shift` (dy, dx).

        The mean is over an 8×8 grid in the centered `crop` (height, width), which defaults to the entire frame.
        """
        grid_fractions = np.linspace(-0.4375, 0.4375, 8)
        height, width = self.shape
        crop_height, crop_width = crop or self.shape
        grid_y = (height - 1) / 2 + grid_fractions * crop_height
        grid_x = (width - 1) / 2 + grid_fractions * crop_width
        y, x = np.meshgrid(grid_y, grid_x)
        points = np.stack([y.ravel(), x.ravel()], axis=1)
        residuals = self.compute_displacements(points) - shift
        squared_distances = np.square(residuals).sum(axis=1)
        return math.sqrt(squared_distances.mean() + self.scatter**2)

    def compute_displacements(self, points: np.ndarray) -> np.ndarray:
        """Compute the (N, 2) displacements (dy, dx) from the GT to the input at (N, 2) GT points (y, x), in px."""
        homogeneous = np.column_stack([points[:, ::-1], np.ones(len(points))])
        projected = homogeneous @ self.homography.T
        return projected[:, 1::-1] / projected[:, 2:] - points


def make_rigid_homography(shape: tuple[int, int], shift: tuple[float, float], degrees: float = 0.0) -> np.ndarray:
    """Return the 3×3 matrix on (x, y, 1) that rotates about the frame's center and then translates.

    `shape` is the frame's (H, W), `shift` is (dy, dx) in px, and positive `degrees` rotate clockwise.
    """
    radians = math.radians(degrees)
    cos = math.cos(radians)
    sin = math.sin(radians)
    rotation = np.array([[cos, -sin], [sin, cos]])
    center = (np.array(shape[::-1]) - 1) / 2
    translation = center + shift[::-1] - rotation @ center
    affine = np.column_stack([rotation, translation])
    return np.vstack([affine, [0, 0, 1]])
