"""The layout of MIPI 2022: Feng-S's arrays with precomputed inputs.

Its directories are the same as UDC-SIT's, so it is identified by its file names and values.
"""

import re
from operator import attrgetter

from udcsit_datasets.format.manifest import Credit

from ..model import SourceFile, SourcePair
from ..names import GT_NAMES, LQ_NAMES
from ..pairing import RoleDirectories, find_split, match_files
from ..readers.dispatch import ReadOptions
from .feng_s import create_hdr_reader

CREDIT = Credit(
    name="MIPI 2022 UDC",
    authors="Ruicheng Feng and the other organisers of the MIPI 2022 challenge",
    license="research use only",
    rehostable=False,
    simulated=True,
)
_ROLE_DIRECTORIES = RoleDirectories(gt=GT_NAMES, lq=LQ_NAMES)
_HDR_THRESHOLD = 2.0
"""MIPI's light sources exceed this value, unlike any value of a frame that is normalized to 0..1."""
_HDR_SAMPLE_COUNT = 8


def find_pairs(files: list[SourceFile], options: ReadOptions) -> list[SourcePair]:
    """Return the MIPI pairs among `files`, or none if they have another layout or the user gave a white level."""
    if options.white_level:
        return []
    files_by_role = _ROLE_DIRECTORIES.group_files(files)
    inputs = files_by_role["lq"]
    if not inputs or not all(map(_has_mipi_path, inputs)):
        return []
    first_input = min(inputs, key=attrgetter("stem"))
    if not first_input.stem.startswith("0") or not _is_non_integer_rgb(first_input):
        return []
    candidates = files_by_role["gt"] or inputs
    if not any(map(_has_hdr_values, candidates[:_HDR_SAMPLE_COUNT])):
        return []
    return match_files(files_by_role, create_hdr_reader, CREDIT)


def _has_mipi_path(file: SourceFile) -> bool:
    is_numbered = re.fullmatch(r"[0-9]{3,}\.npy", file.parts[-1]) is not None
    return is_numbered and find_split(file) is not None


def _is_non_integer_rgb(file: SourceFile) -> bool:
    reader = create_hdr_reader(file)
    if reader.read_header().shape[0] != 3:
        return False
    fractional_parts = reader.read_frame().pixels % 1
    return bool(fractional_parts.any())


def _has_hdr_values(file: SourceFile) -> bool:
    pixels = create_hdr_reader(file).read_frame().pixels
    return bool(pixels.max() > _HDR_THRESHOLD)
