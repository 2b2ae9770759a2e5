"""Transforms for raw data that complement torchvision's v2 transforms.

A loader's frames are `BayerImage`s. torchvision's geometric transforms treat these as a mosaic, which preserves their
Bayer cell.
"""

from udcsit_datasets.format.encoding import inverse_reinhard, reinhard
from udcsit_datasets.image.bayer import pack, unpack
from udcsit_datasets.image.visualization import to_rgb

from ..kernels import InvertibleDihedral
from ..tensors import BayerImage
from .conversion import bayer_image, marked
from .flare import RandomFlare
from .input_only import InputOnly
from .mixup import RandomMixUp
from .normalization import normalize
from .rendering import to_unclipped_srgb
from .symmetries import RandomDihedral, dihedral

__all__ = [
    "BayerImage",
    "InputOnly",
    "InvertibleDihedral",
    "RandomDihedral",
    "RandomFlare",
    "RandomMixUp",
    "bayer_image",
    "dihedral",
    "inverse_reinhard",
    "marked",
    "normalize",
    "pack",
    "reinhard",
    "to_rgb",
    "to_unclipped_srgb",
    "unpack",
]
