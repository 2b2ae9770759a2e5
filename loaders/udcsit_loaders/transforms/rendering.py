"""An sRGB rendering for losses, whose gradient is bounded and never 0."""

import torch
from torch import Tensor

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.visualization import compute_balanced_rgb

_LINEAR_SEGMENT_END = 0.0031308
_LINEAR_SEGMENT_SLOPE = 12.92


def to_unclipped_srgb(frames: Tensor, encoding: Encoding | None = None) -> Tensor:
    """Convert frames to sRGB of the same size and orientation, for a loss.

    `to_rgb` has an unbounded gradient near black, and none where white balance clips a channel. This function applies
    the sRGB curve, whose slope is at most 12.92, and extends it below 0 and above 1 instead of clipping.

    Args:
        frames: (..., C, H, W) floats in 0..1, with one, three or four channels.
        encoding: The frames' encoding. Its white balance is applied, and the curve is unless its `gamma` is 1. By
            default, Bayer planes get UDC-SIT's white balance, and other frames are taken as gamma-encoded already.

    Returns:
        (..., 3, H, W) sRGB. Highlights can exceed 1.

    Raises:
        UdcsitError: If the frames are integers, or have another number of channels.

    Example:
        >>> transforms.to_unclipped_srgb(torch.ones(4, 1, 1)).flatten()
        tensor([1.3235, 1.0000, 1.3235])
    """
    channel_count = frames.shape[-3]
    channel_counts = (1, 3, 4) if encoding is None else (len(encoding.black_level),)
    if channel_count not in channel_counts:
        raise UdcsitError(f"frames must have {' or '.join(map(str, channel_counts))} channels; got {channel_count}")
    rgb = compute_balanced_rgb(frames.as_subclass(Tensor), None if encoding is None else encoding.white_balance)
    is_linear = channel_count == 4 if encoding is None else encoding.gamma != 1
    if not is_linear:
        return rgb
    # The clamp keeps the gradient of the branch that is not selected finite.
    curve = 1.055 * rgb.clamp(min=_LINEAR_SEGMENT_END) ** (1 / 2.4) - 0.055
    return torch.where(rgb > _LINEAR_SEGMENT_END, curve, _LINEAR_SEGMENT_SLOPE * rgb)
