"""The figure of a calibration: the PSF and its parts, the shading, and real inputs beside simulated ones."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

from udcsit_datasets.format.encoding import Encoding, reinhard
from udcsit_datasets.image.display import DisplayModel
from udcsit_datasets.image.lamps import MAX_THUMBNAIL_LENGTH
from udcsit_datasets.image.psf import split_psf
from udcsit_datasets.image.visualization import apply_orientation, convert_frame_to_image

from .run import HeldOutPair

_COLUMN_COUNT = 5
_PSF_DECADES = 4.5
_ROW_TITLES = {"gt": "GT", "input": "input", "calibrated": "predicted", "fitted_lamps": "with fitted lamps"}
# The margins are fixed, since a layout engine would draw the figure twice.
_OPTICS_MARGINS = {"left": 0.04, "right": 0.97, "bottom": 0.1, "top": 0.88, "wspace": 0.25}
_PAIRS_MARGINS = {"left": 0.01, "right": 0.99, "bottom": 0.01, "top": 0.97, "wspace": 0.05, "hspace": 0.12}


def plot_calibration(
    display: DisplayModel, pairs: Sequence[HeldOutPair], pair_ids: Sequence[str], encoding: Encoding
) -> bytes:
    """Return the figure as a PNG. It shows evenly spaced held-out `pairs`, upright as `encoding` has them."""
    figure = Figure(figsize=(15, 16))
    optics_figure, pairs_figure = figure.subfigures(2, squeeze=False, height_ratios=(1, 4.4)).ravel()
    _plot_optics(optics_figure, display, encoding.orientation)

    indices = np.unique(np.linspace(0, len(pairs) - 1, _COLUMN_COUNT).round().astype(int))
    axes_rows = pairs_figure.subplots(len(_ROW_TITLES), len(indices), squeeze=False, gridspec_kw=_PAIRS_MARGINS)
    for axes_column, index in zip(axes_rows.T, indices, strict=True):
        pair = pairs[index]
        frames = pair.predictions | {"gt": pair.thumbnails.gt, "input": pair.thumbnails.lq}
        for axes, (name, title) in zip(axes_column, _ROW_TITLES.items(), strict=True):
            score = f", {pair.psnr[name]:.1f} dB" if name not in ("gt", "input") else ""
            axes.set_axis_off()
            axes.imshow(_render_light(frames[name], encoding))
            axes.set_title(f"{pair_ids[index]}: {title}{score}", parse_math=False)
    output = io.BytesIO()
    figure.savefig(output, format="png", dpi=110)
    return output.getvalue()


def _plot_optics(figure: Any, display: DisplayModel, orientation: int) -> None:
    """Plot the green PSF and its parts on one log scale, and the green shading."""
    *psf_axes, shading_axes = figure.subplots(1, _COLUMN_COUNT, gridspec_kw=_OPTICS_MARGINS)
    frame_length = min(display.frame_length, MAX_THUMBNAIL_LENGTH)
    scale = display.frame_length / frame_length
    psf = display.render_psf(frame_length)
    kernels = {"PSF": psf, **split_psf(psf)}
    radius = scale * psf.shape[-1] / 2
    max_value = np.quantile(psf[1], 0.9995) / scale**2
    norm = LogNorm(max_value / 10**_PSF_DECADES, max_value, clip=True)
    for axes, (name, kernel) in zip(psf_axes, kernels.items(), strict=True):
        density = apply_orientation(kernel[1], orientation).clip(1e-20) / scale**2
        image = axes.imshow(density, "magma", norm, extent=(-radius, radius, radius, -radius))
        axes.set_title(f"{name}: {kernel[1].sum():.1%} of the light", fontsize="medium")
    figure.colorbar(image, ax=psf_axes, label="fraction of green light per pixel", pad=0.01)

    height, width = (display.frame_shape / scale).astype(int)
    shading = apply_orientation(display.render_shading(height, width)[1], orientation)
    figure.colorbar(shading_axes.imshow(shading), label="gain, relative to the center")
    shading_axes.set(title="shading", xticks=(), yticks=())


def _render_light(rgb: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Convert (3, h, w) linear light to an upright image."""
    if encoding.tone_map != "none":
        return convert_frame_to_image(reinhard(rgb), encoding)
    return convert_frame_to_image(rgb, replace(encoding, gamma=2.2))
