"""The layout of Feng-R, which was captured with two cameras.

The GT is in `AlignFormer`, and is valid where `mask` is white. The images in `ref` are not aligned, and are ignored.
"""

from udcsit_datasets.format.manifest import Credit

from ..model import SourceFile, SourcePair
from ..pairing import RoleDirectories, match_files
from ..readers.dispatch import ReadOptions
from ..readers.images import ImageReader

CREDIT = Credit(
    name="Feng-R",
    authors="Ruicheng Feng and co-authors, Generating Aligned Pseudo-Supervision from Non-Aligned Data, CVPR 2023",
    license="non-commercial use only",
    rehostable=False,
)
_ROLE_DIRECTORIES = RoleDirectories(gt=["alignformer"], lq=["lq"], mask=["mask"])


def find_pairs(files: list[SourceFile], options: ReadOptions) -> list[SourcePair]:
    """Return the Feng-R pairs among `files`, or none if they have another layout."""
    aligned_files = (file for file in files if "ref" not in file.casefolded_directory[-2:])
    files_by_role = _ROLE_DIRECTORIES.group_files(aligned_files)
    if not files_by_role["gt"]:
        return []
    return match_files(files_by_role, ImageReader, CREDIT)
