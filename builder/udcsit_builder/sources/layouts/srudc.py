"""The layout of SRUDC: synthetic pairs with scattering. If a split has both versions, `_new` is used."""

from udcsit_datasets.format.manifest import Credit

from ..model import SourceFile, SourcePair
from ..pairing import RoleDirectories, find_split, match_files
from ..readers.dispatch import ReadOptions
from ..readers.images import ImageReader

CREDIT = Credit(
    name="SRUDC",
    authors="Binbin Song, Xiangyu Chen, Shuning Xu and Jiantao Zhou",
    license="no licence granted",
    rehostable=False,
    simulated=True,
)
_ROLE_DIRECTORIES = RoleDirectories(gt=["hqsyn", "hqsynnew"], lq=["lqsyn", "lqsynnew"])
_OLD_VERSION_DIRECTORIES = frozenset(("hq_syn", "lq_syn"))


def find_pairs(files: list[SourceFile], options: ReadOptions) -> list[SourcePair]:
    """Return the SRUDC pairs among `files`, or none if they have another layout."""
    updated_splits = {find_split(file) for file in files if "hq_syn_new" in file.casefolded_directory}

    def is_superseded(file: SourceFile) -> bool:
        is_old_version = not _OLD_VERSION_DIRECTORIES.isdisjoint(file.casefolded_directory)
        return is_old_version and find_split(file) in updated_splits

    files_by_role = _ROLE_DIRECTORIES.group_files(file for file in files if not is_superseded(file))
    if not files_by_role["gt"]:
        return []
    return match_files(files_by_role, ImageReader, CREDIT)
