"""`udcsit calibrate`, which fits a display model to a dataset's pairs."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from udcsit_datasets.errors import UdcsitError, validate_integers
from udcsit_datasets.image.display import DisplayModel
from udcsit_datasets.io.files import expand_path, validate_writable_path, write_file
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.revisions import open_revision, validate_unpublished_path
from udcsit_datasets.io.urls import redact_url, validate_local_path

from ..calibration.samples import RawPair
from ..storage.pixel_reader import sample_rows_with_gt, select_rows
from .build import StrPath

_MIN_FRAME_SIZE = 64
_MAX_PAIR_COUNT = 1000
"""The limit on `limit`. Each pair takes about 7 MB of memory."""
_HELD_OUT_INTERVAL = 5
_MAX_NEIGHBOR_RUN = 5
"""Without scenes, up to this many consecutive pairs are treated as one scene, since neighbors often show one view."""
_MIN_STEP_COUNT = 300
_STEPS_PER_PAIR = 7.5


@dataclass(frozen=True)
class Calibration:
    """The result of `calibrate`.

    Attributes:
        display: The fitted display.
        output: The file that it was saved to.
        figure: The file of the figure.
        fitted_ids: The ids of the pairs that it was fitted to.
        held_out_ids: The ids of the pairs that it was scored on.
        psnr: The mean PSNR in dB with which each of these predicts the held-out inputs, given the best gain for each
            color: "gt", the GT itself; "default_display", the defaults of `simulate`; "calibrated", the display; and
            "fitted_lamps", the display with each pair's lamp energies and outside light fitted to its input.
    """

    display: DisplayModel
    output: Path
    figure: Path
    fitted_ids: list[str]
    held_out_ids: list[str]
    psnr: dict[str, float]


def calibrate(
    dataset: StrPath,
    output: StrPath = "display.npz",
    *,
    split: str = "train",
    limit: int = 100,
    steps: int | None = None,
    seed: int = 0,
    device: str | None = None,
    progress: bool = False,
) -> Calibration:
    """Fit a display's PSF, shading, noise and lamp energies to aligned pairs. This requires torch.

    About a fifth of the pairs are held out, in whole scenes, to score the fit. No other split is read.

    Args:
        dataset: A dataset's directory or URL, or a Hub repo.
        output: The `.npz` file to write. The figure gets the same name with the suffix `.png`.
        split: The split to read.
        limit: The number of evenly spaced pairs to use, at most 1,000.
        steps: The number of optimization steps for the PSF. By default 7.5 per fitted pair, and at least 300.
        seed: The random seed for the order of the pairs.
        device: The torch device. By default, a GPU if there is one.
        progress: Show progress on stderr.

    Returns:
        The display, and its scores on the held-out pairs.

    Raises:
        UdcsitError: If an option is invalid, or the split has fewer than two scenes with a GT or frames under 64 px.

    Example:
        >>> sorted(calibrate("udcsit", "display.npz", limit=8, steps=3).psnr)
        ['calibrated', 'default_display', 'fitted_lamps', 'gt']
    """
    validate_integers(0, seed=seed)
    validate_integers(1, steps=steps)
    validate_integers(2, limit=limit)
    if limit > _MAX_PAIR_COUNT:
        raise UdcsitError(f"limit={limit} is not valid; it must be at most {_MAX_PAIR_COUNT}")
    output_path, figure_path = _prepare_output_paths(output)
    revision = open_revision(dataset)
    selection = sample_rows_with_gt(select_rows(revision, split), limit)
    pairs = selection[0][1]
    location = f"{redact_url(dataset)}, split {split}"
    _, height, width = pairs.shapes[0]
    if min(height, width) < _MIN_FRAME_SIZE:
        raise UdcsitError(f"{location}: its frames are {height}×{width}, and calibration needs {_MIN_FRAME_SIZE} px")
    fitted_rows, held_out_rows = _hold_out_scenes(pairs, [row for _, _, row in selection])
    if not fitted_rows:
        raise UdcsitError(f"{location}: calibration needs at least 2 scenes, so that one can be held out; got 1")

    from ..calibration.figure import plot_calibration
    from ..calibration.run import CalibrationOptions, run_calibration

    step_count = steps or max(_MIN_STEP_COUNT, math.ceil(_STEPS_PER_PAIR * len(fitted_rows)))
    display, held_out_pairs = run_calibration(
        [partial(_read_raw_pair, pairs, row) for row in fitted_rows],
        [partial(_read_raw_pair, pairs, row) for row in held_out_rows],
        CalibrationOptions(step_count, seed, device, progress),
    )
    display.save(output_path)
    held_out_ids = [pairs.ids[row] for row in held_out_rows]
    write_file(figure_path, plot_calibration(display, held_out_pairs, held_out_ids, pairs.encodings[0]))
    psnr = {name: float(np.mean([pair.psnr[name] for pair in held_out_pairs])) for name in held_out_pairs[0].psnr}
    return Calibration(display, output_path, figure_path, [pairs.ids[row] for row in fitted_rows], held_out_ids, psnr)


def summarize_calibration(calibration: Calibration) -> dict[str, Any]:
    """Return the results that `udcsit calibrate` prints. The PSF's, the shading's and the gain's are those of green."""
    display = calibration.display
    has_noise = bool(display.shot_noise or display.read_noise)
    exposure_spreads = np.sqrt(np.diag(display.exposure_covariance)).tolist()
    return {
        "output": str(calibration.output),
        "figure": str(calibration.figure),
        "fitted_ids": calibration.fitted_ids,
        "held_out_ids": calibration.held_out_ids,
        "psnr": calibration.psnr,
        "core_light": float(display.core[1].sum()),
        "tail_light": float(display.tail[1].sum()),
        "veil_light": float(display.veil[1]),
        "curvature": display.curvature,
        "min_shading": float(display.shading[1].min() / display.shading[1].max()),
        "gain": math.exp(display.exposure_mean[1]),
        "gain_spread": math.exp(exposure_spreads[1]),
        "lamp_energy": display.typical_lamp_energy,
        "lamp_spread": math.exp(math.hypot(display.lamp_spread, exposure_spreads[3])),
        "shot_noise": display.shot_noise if has_noise else None,
        "read_noise": display.read_noise if has_noise else None,
    }


def _prepare_output_paths(output: StrPath) -> tuple[Path, Path]:
    """Return the paths of the display and of its figure. Fail now, before the fit, if they cannot be written."""
    validate_local_path("`output`", output)
    output_path = expand_path(output)
    if output_path.suffix.lower() != ".npz":
        raise UdcsitError(f"{output_path}: the output must end in .npz, as in display.npz")
    paths = (output_path, output_path.with_suffix(".png"))
    for path in paths:
        validate_unpublished_path(path)
        validate_writable_path(path)
    return paths


def _hold_out_scenes(pairs: PairTable, rows: list[int]) -> tuple[list[int], list[int]]:
    """Split `rows` into those to fit and those to hold out, which are every fifth scene."""
    run_length = min(_MAX_NEIGHBOR_RUN, max(1, len(pairs) // (2 * _HELD_OUT_INTERVAL)))
    scenes = [pairs.scenes[row] or row // run_length for row in rows]
    distinct_scenes = list(dict.fromkeys(scenes))
    first_index = min(_HELD_OUT_INTERVAL // 2, len(distinct_scenes) - 1)
    held_out_scenes = set(distinct_scenes[first_index::_HELD_OUT_INTERVAL])
    held_out_rows = [row for row, scene in zip(rows, scenes, strict=True) if scene in held_out_scenes]
    return [row for row in rows if row not in held_out_rows], held_out_rows


def _read_raw_pair(pairs: PairTable, row: int) -> RawPair:
    return RawPair(pairs.read_frame("gt", row), pairs.read_frame("lq", row), pairs.encodings[row])
