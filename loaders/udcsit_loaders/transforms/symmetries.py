"""The eight symmetries of a square, as transforms that preserve the Bayer cell."""

from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from udcsit_datasets.errors import UdcsitError

from ..kernels import apply_symmetry
from ..symmetry import Symmetry


def dihedral[Image: torch.Tensor](
    image: Image, transpose: bool = False, vertical: bool = False, horizontal: bool = False
) -> Image:
    """Apply one of the eight symmetries of a square. A `BayerImage` keeps its Bayer cell.

    For Bayer planes it discards photosites, so it has no inverse. `InvertibleDihedral` has one.

    Args:
        image: (..., H, W) values.
        transpose: Whether to swap rows and columns, which is done before the flips.
        vertical: Whether to flip top and bottom.
        horizontal: Whether to flip left and right.

    Returns:
        A tensor of the same class as `image`.

    Example:
        >>> transforms.dihedral(torch.tensor([[1, 2], [3, 4]]), transpose=True, horizontal=True).tolist()
        [[3, 1], [4, 2]]
    """
    return apply_symmetry(image, Symmetry(transpose, vertical, horizontal))


class RandomDihedral(v2.Transform):
    """A transform that applies one of the eight symmetries at random, or one of the four flips to a non-square patch.

    Example:
        >>> loader = patch_loader("udcsit", size=64, transform=transforms.RandomDihedral())
    """

    def check_inputs(self, flat_inputs: list[Any]) -> None:
        """Raise UdcsitError if the inputs are several plain tensors, of which only the first would be transformed."""
        plain_tensors = [value for value in flat_inputs if type(value) is torch.Tensor and value.ndim >= 3]
        has_typed_frame = any(isinstance(value, tv_tensors.Image) for value in flat_inputs)
        if len(plain_tensors) > 1 and not has_typed_frame:
            raise UdcsitError(
                f"RandomDihedral got {len(plain_tensors)} plain tensors, and torchvision would transform only the "
                "first. Pass it to the loader as `transform`, or convert the batch with `transforms.marked`"
            )

    def make_params(self, flat_inputs: list[Any]) -> dict[str, Any]:
        """Sample the arguments of `dihedral`."""
        transpose, vertical, horizontal = (torch.rand(3) < 0.5).tolist()
        height, width = flat_inputs[0].shape[-2:]
        return {"transpose": transpose and height == width, "vertical": vertical, "horizontal": horizontal}

    def transform(self, inpt: Any, params: dict[str, Any]) -> Any:
        """Apply the sampled symmetry to one input."""
        return dihedral(inpt, **params)
