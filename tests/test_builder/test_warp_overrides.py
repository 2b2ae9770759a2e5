"""A shift override moves the input's crop window, and keeps the GT's warp."""

import numpy as np
import pytest
from scipy import ndimage

from support.pairs import generate_scene, make_source, write_lines
from udcsit_builder import build
from udcsit_datasets import load_dataset


def build_rotated_pair(directory, shift, override=None, **options):
    """Build a pair whose input is rotated by 1° and translated by `shift`, and return its row.

    `override` is the (dy, dx) to write to an annotation file, or None to measure the shift.
    """
    gt = np.rint(generate_scene(6, (300, 260)))
    rotated = ndimage.rotate(gt, 1, axes=(1, 2), reshape=False, order=1, mode="mirror")
    lq = np.roll(np.rint(rotated), shift, axis=(1, 2))
    make_source(directory / "source", {"1": (gt, lq)})
    if override is not None:
        dy, dx = override
        options["overrides"] = write_lines(directory / "overrides.csv", "id,dy,dx", f"1,{dy},{dx}")
    summary = build(directory / "source", directory / "out", **options)
    return load_dataset(summary.output)["train"][0]


@pytest.mark.parametrize("warp", ["rigid", "homography"])
def test_override_shifts_only_the_input(tmp_path, warp):
    measured = build_rotated_pair(tmp_path / "measured", (4, -9), warp=warp)
    overridden = build_rotated_pair(tmp_path / "overridden", (4, -9), override=(5, -9), warp=warp)
    np.testing.assert_array_equal(overridden["gt"], measured["gt"])
    np.testing.assert_array_equal(overridden["lq"][:, :-1], measured["lq"][:, 1:])
    assert overridden["residual"] == pytest.approx(1, abs=0.1)


def test_pair_with_an_override_beyond_max_shift_is_warped(tmp_path):
    row = build_rotated_pair(tmp_path, (4, -12), override=(4, -12), warp="rigid", max_shift=5, crop=(192, 192))
    assert row["residual"] < 0.1
