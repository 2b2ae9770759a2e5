"""Matching of GT, input and mask files by split and id, which all layouts share."""

import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from udcsit_datasets.errors import UdcsitError, format_truncated_list
from udcsit_datasets.format.ids import normalize_filename
from udcsit_datasets.format.manifest import Credit

from .model import MAX_REPORTED_ERRORS, FrameReader, SourceFile, SourcePair
from .names import SPLITS_BY_DIRECTORY_NAME, normalize_word
from .readers import dispatch, images

_get_stem = attrgetter("stem")


class PairKey(NamedTuple):
    """The split and the normalized id, which the files of one pair share."""

    split: str | None
    normalized_id: str


@dataclass(frozen=True)
class RoleDirectories:
    """The directory names of each role in a layout, in the form that `normalize_word` returns."""

    gt: Collection[str]
    lq: Collection[str]
    mask: Collection[str] = ()

    def group_files(self, files: Iterable[SourceFile]) -> dict[str, list[SourceFile]]:
        """Group the frame files among `files` by the role of their nearest ancestor directory that has one."""
        names_by_role = {"gt": self.gt, "lq": self.lq, "mask": self.mask}
        roles_by_name = {name: role for role, names in names_by_role.items() for name in names}
        files_by_role: dict[str, list[SourceFile]] = {role: [] for role in names_by_role}
        for file in files:
            if file.suffix in dispatch.FRAME_SUFFIXES and (role := _match_nearest_directory(file, roles_by_name)):
                files_by_role[role].append(file)
        return files_by_role


def find_split(file: SourceFile) -> str | None:
    """Return the split of the nearest ancestor directory of `file` that names one."""
    return _match_nearest_directory(file, SPLITS_BY_DIRECTORY_NAME)


def _match_nearest_directory(file: SourceFile, values_by_name: Mapping[str, str]) -> str | None:
    for name in map(normalize_word, reversed(file.casefolded_directory)):
        if name in values_by_name:
            return values_by_name[name]
    return None


def index_files(
    files: Iterable[SourceFile], get_id: Callable[[SourceFile], str] = _get_stem
) -> dict[PairKey, SourceFile]:
    """Index the files of one role by split and id, and raise UdcsitError for duplicates.

    A sidecar image, which a camera saves under the name of a raw file, is ignored.
    """
    files_by_key: dict[PairKey, SourceFile] = {}
    for file in sorted(files, key=_is_image):
        key = PairKey(find_split(file), normalize_filename(get_id(file)))
        first_file = files_by_key.setdefault(key, file)
        is_sidecar = _is_image(file) and not _is_image(first_file)
        if first_file.stat_fingerprint != file.stat_fingerprint and not is_sidecar:
            raise file.make_error(f"{first_file.name} has the same name and role; rename or remove one")
    return files_by_key


def _is_image(file: SourceFile) -> bool:
    return file.suffix in images.IMAGE_SUFFIXES


def match_files(
    files_by_role: Mapping[str, Sequence[SourceFile]],
    create_reader: Callable[[SourceFile], FrameReader],
    credit: Credit | None = None,
    get_id: Callable[[SourceFile], str] = _get_stem,
) -> list[SourcePair]:
    """Return a pair for every input, with the GT and the mask of the same split and id.

    An input may lack a GT, since a test split may have none. A `credit` identifies a known dataset, whose pairs are
    already aligned.
    """
    gts = index_files(files_by_role["gt"], get_id)
    inputs = index_files(files_by_role["lq"], get_id)
    masks = index_files(files_by_role.get("mask", ()), get_id)
    if gts and not inputs:
        raise UdcsitError(
            f"{format_truncated_list([gt.name for gt in gts.values()], 3)}: no input of the same name, and the sources "
            "have no inputs at all. Pass the directory that has both GT/ and input/, or list the pairs with --pairs"
        )
    if orphan_gts := [gt.name for key, gt in gts.items() if key not in inputs]:
        raise UdcsitError(
            f"{format_truncated_list(orphan_gts, MAX_REPORTED_ERRORS)}: no input of the same name. "
            "Add the input or remove the GT; "
            "if GTs and inputs are numbered independently, list the pairs with --pairs"
        )
    if masks and (unmasked_inputs := [lq.name for key, lq in inputs.items() if key not in masks]):
        raise UdcsitError(
            f"{format_truncated_list(unmasked_inputs)}: no mask of the same name; add the mask or remove the pair"
        )
    return [
        SourcePair(
            id=unicodedata.normalize("NFC", get_id(lq)),
            split=key.split,
            lq=create_reader(lq),
            gt=create_reader(gts[key]) if key in gts else None,
            mask=create_reader(masks[key]) if key in masks else None,
            is_aligned=credit is not None,
            credits=(credit,) if credit else (),
        )
        for key, lq in inputs.items()
    ]
