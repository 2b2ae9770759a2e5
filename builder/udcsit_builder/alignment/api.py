"""The public `align` function, which validates its arguments and dispatches to an alignment method."""

from typing import Literal

import numpy as np

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_minimum

from .defaults import DEFAULT_LOSS_WEIGHTS, DEFAULT_MAX_SHIFT
from .result import Alignment


def align(
    gt: np.ndarray,
    lq: np.ndarray,
    *,
    max_shift: int = DEFAULT_MAX_SHIFT,
    method: Literal["dft", "paper"] = "dft",
    thorough: bool = False,
    weights: tuple[float, float, float] = DEFAULT_LOSS_WEIGHTS,
    crop: tuple[int, int] | None = None,
    max_rotation: float = 0.0,
    rotation_step: float = 0.1,
    white_level: float = 1023.0,
    device: str | None = None,
) -> Alignment:
    """Measure the shift (dy, dx) such that `lq[:, y + dy, x + dx]` corresponds to `gt[:, y, x]`.

    Args:
        gt: The clean frame, as (C, H, W) raw values with one, three or four channels. Four channels are the Bayer
            planes G, R, B, G.
        lq: The degraded frame, of the same shape.
        max_shift: The largest accepted shift along each axis, in px.
        method: "dft" estimates a subpixel shift, rotation, scale and tilt by phase correlation. "paper" is Algorithm 1
            of the UDC-SIT paper, which evaluates every integer shift and requires torch. Only "paper" uses `weights`
            and the arguments after it.
        thorough: Whether to refine the result with a second pass over the entire frame. This is slower, and is
            recommended before resampling with the result.
        weights: The loss weights of the distances between pixels, between Fourier amplitudes and between Fourier
            phases.
        crop: The (height, width) of the compared region, in px. The default is the largest multiple of 256 that leaves
            a margin of `max_shift`.
        max_rotation: The rotation to search in each direction, in degrees.
        rotation_step: The step of the rotation search, in degrees.
        white_level: The raw value that is normalized to 1.
        device: The torch device. The default is CUDA if it is available.

    Returns:
        The alignment. Check its `ok` attribute before use: frames that do not match raise no exception.

    Raises:
        UdcsitError: If the shapes differ, or an argument is not valid.

    Example:
        >>> gt = load_dataset("udcsit", split="train")[0]["gt"]
        >>> alignment = align(gt, np.roll(gt, (3, -7), axis=(1, 2)))
        >>> alignment.ok, alignment.whole_shift
        (True, (3, -7))
    """
    from .dft import align_by_phase_correlation  # A build that aligns nothing does not need this slow import.

    validate_choice("method", method, ("dft", "paper"))
    validate_minimum(0, max_shift=max_shift, max_rotation=max_rotation)
    if hasattr(gt, "pixels") or hasattr(lq, "pixels"):
        raise UdcsitError("gt and lq must be arrays; pass the `pixels` attribute of the result of `read_frame`")
    gt = np.asarray(gt)
    lq = np.asarray(lq)
    if gt.shape != lq.shape or gt.ndim != 3 or len(gt) not in (1, 3, 4) or not gt.size:
        raise UdcsitError(
            f"gt and lq must have the same (C, H, W) shape with 1, 3 or 4 channels; got {gt.shape} and {lq.shape}"
        )
    dft_alignment = align_by_phase_correlation(gt, lq, max_shift, thorough)
    if method == "dft":
        return dft_alignment

    from .paper import SearchConfig, align_by_exhaustive_search

    config = SearchConfig(max_shift, weights, crop, max_rotation, rotation_step, white_level, device)
    return align_by_exhaustive_search(gt, lq, config, dft_alignment)
