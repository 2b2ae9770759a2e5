"""`udcsit compare`: statistics of datasets, as in the paper's Tables 1 and B.1 and the SRUDC supplement's Figure 2."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from udcsit_datasets import metrics
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.format.schema import MAP_COLUMNS
from udcsit_datasets.image import bayer
from udcsit_datasets.image.filters import disable_opencv_threading
from udcsit_datasets.image.visualization import convert_frame_to_image
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.progress import iterate_with_progress
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.labels import UNKNOWN_INDEX

from ..analysis.flare_maps import make_thumbnail
from ..analysis.shading import estimate_transmittance
from ..concurrency import map_on_threads
from ..storage.pixel_reader import SelectedRows, sample_rows_with_gt, select_rows

_HSV_CHANNELS = ("hue", "saturation", "value")
_BIN_EDGES = np.linspace(0, 1, 41)
_COLOR_NAMES = {1: "grey", 3: "RGB"}
"""By channel count."""
_NOISE_FRACTION = 0.9
_GAUSSIAN_TRIMMED_MEAN = 0.657
"""The mean of the smallest `_NOISE_FRACTION` of the absolute values of a unit Gaussian."""


@dataclass(frozen=True)
class DatasetProfile:
    """The statistics of one dataset.

    Attributes:
        facts: The dataset's properties, and the mean of each measurement.
        histograms: By HSV channel and then by "gt" and "lq", the fraction of images whose mean is in each of 40 bins.
    """

    summary: dict[str, Any]
    histograms: dict[str, dict[str, list[float]]]


def profile_dataset(revision: Revision, limit: int | None = None, progress: bool = False) -> DatasetProfile:
    """Describe `revision`, and measure its pairs that have a GT, or `limit` evenly spaced ones."""
    rows = select_rows(revision)
    measured_rows = sample_rows_with_gt(rows, limit)
    with disable_opencv_threading():
        results = map_on_threads(_measure_pair, measured_rows)
        measurements = list(iterate_with_progress(results, "Measuring", len(measured_rows), progress))
    series = {name: np.array([values[name] for values in measurements]) for name in measurements[0]}

    summary = _describe_dataset(revision.manifest, rows)
    summary["pairs_measured"] = len(measurements)
    for name, values in series.items():
        if not name.endswith(_HSV_CHANNELS):
            summary[name] = float(values.mean())
    histograms = {}
    for channel in _HSV_CHANNELS:
        gt_means = series[f"gt_{channel}"]
        lq_means = series[f"lq_{channel}"]
        summary[f"{channel}_shift"] = float((lq_means - gt_means).mean())
        histograms[channel] = {"gt": _compute_histogram(gt_means), "lq": _compute_histogram(lq_means)}
    return DatasetProfile(summary, histograms)


def plot_histograms(profiles: Mapping[str, DatasetProfile], file_format: str) -> bytes:
    """Plot one row of HSV histograms for each dataset, and return the content of the image file."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 2.4 * len(profiles)), layout="constrained")
    axes_rows = figure.subplots(len(profiles), 3, squeeze=False)
    for axes_row, (dataset_name, dataset_profile) in zip(axes_rows, profiles.items(), strict=True):
        for axes, (channel, fractions) in zip(axes_row, dataset_profile.histograms.items(), strict=True):
            shift = dataset_profile.summary[f"{channel}_shift"]
            axes.stairs(fractions["gt"], _BIN_EDGES, color="tab:red", label="GT")
            axes.stairs(fractions["lq"], _BIN_EDGES, color="tab:blue", label="input")
            axes.set_xlabel(f"mean {channel} (shift {shift:+.3f})")
        axes_row[0].set_ylabel("fraction of images")
        axes_row[1].set_title(f"{dataset_name} ({dataset_profile.summary['scene']})", parse_math=False)
        axes_row[2].legend()
    output = io.BytesIO()
    figure.savefig(output, format=file_format, dpi=110)
    return output.getvalue()


def _describe_dataset(manifest: Manifest, rows: SelectedRows) -> dict[str, Any]:
    """Return the properties that need no pixels. The encoding is that of the first pair."""
    tables = [pairs for _, pairs, _ in rows]
    encoding = tables[0].encodings[0]
    is_hdr = encoding.tone_map != "none"
    has_labels = any((indices != UNKNOWN_INDEX).any() for pairs in set(tables) for indices in pairs.labels.values())
    bayer_name = f"{bayer.format_pattern(encoding.bayer_cell)} Bayer as stored"
    splits = list(manifest.splits.values())
    shapes = dict.fromkeys(split.shape for split in splits)
    return {
        "revision": manifest.revision,
        "scene": "simulated" if manifest.simulated else "real",
        "pairs": len(rows),
        "annotations": has_labels,
        "licence": manifest.license,
        "raw_sensor_data": bool(encoding.bayer_cell),
        "colour": _COLOR_NAMES.get(len(encoding.black_level), bayer_name),
        "dimensions": ", ".join(f"{height}×{width}×{channel_count}" for channel_count, height, width in shapes),
        "dynamic_range": "HDR" if is_hdr else "LDR",
        "tone_mapping": is_hdr,
        "value_range": f"{min(encoding.black_level):g} to {encoding.white_level:g}",
        "stored_type": splits[0].dtype,
    }


def _measure_pair(selection: tuple[str, PairTable, int]) -> dict[str, float]:
    """Return one pair's input scores, transmittance, noise levels, map coverages and HSV means."""
    _, pairs, row = selection
    encoding = pairs.encodings[row]
    gt = pairs.read_normalized_frame("gt", row)
    lq = pairs.read_normalized_frame("lq", row)
    linear_gt = encoding.to_linear(pairs.read_frame("gt", row)[:, ::4, ::4]).mean(axis=0)
    linear_lq = encoding.to_linear(pairs.read_frame("lq", row)[:, ::4, ::4]).mean(axis=0)
    measurements = {
        "input_psnr": metrics.psnr(lq, gt),
        "input_ssim": metrics.ssim(lq, gt),
        "transmittance": estimate_transmittance(linear_gt, linear_lq),
        "input_noise": _estimate_noise(lq[0]),
        "gt_noise": _estimate_noise(gt[0]),
    }
    for map_name, flare_map in zip(MAP_COLUMNS[:-1], pairs.get_maps(row), strict=False):
        coverage = math.nan if flare_map is None else float(flare_map.mean() / 255)
        measurements[map_name.replace("_map", "_cover")] = coverage
    for column in ("gt", "lq"):
        rgb = convert_frame_to_image(make_thumbnail(pairs.read_frame(column, row), encoding), encoding)
        hsv_means = cv2.mean(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV_FULL))
        for channel, mean in zip(_HSV_CHANNELS, hsv_means, strict=False):
            measurements[f"{column}_{channel}"] = mean / 255
    return measurements


def _estimate_noise(plane: np.ndarray) -> float:
    """Estimate the noise's standard deviation from the diagonal detail of 2×2 blocks.

    The largest tenth of the coefficients is discarded, because it contains the edges. The estimate uses the mean of
    the rest, because a median of integer raw values changes in steps.
    """
    cropped = plane[: plane.shape[0] // 2 * 2, : plane.shape[1] // 2 * 2]
    differences = cropped[::2, ::2] - cropped[1::2, ::2] - cropped[::2, 1::2] + cropped[1::2, 1::2]
    coefficients = np.abs(differences).ravel() / 2
    noise_count = int(_NOISE_FRACTION * len(coefficients))
    smallest = np.partition(coefficients, noise_count)[:noise_count]
    return float(smallest.mean() / _GAUSSIAN_TRIMMED_MEAN)


def _compute_histogram(values: np.ndarray) -> list[float]:
    """Return the fraction of `values` in each bin."""
    counts, _ = np.histogram(values, _BIN_EDGES)
    return (counts / len(values)).tolist()
