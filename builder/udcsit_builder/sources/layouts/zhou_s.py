"""The layout of Zhou-S: images of a monitor through two panels. Ids start with the panel, as in `poled_17`."""

import re
from dataclasses import replace
from functools import partial

from udcsit_datasets.format.manifest import Credit

from ..model import SourceFile, SourcePair
from ..names import SPLIT_NAMES
from ..pairing import RoleDirectories, match_files
from ..readers.dispatch import ReadOptions
from ..readers.images import ImageReader, MatStackReader

CREDIT = Credit(
    name="Zhou-S",
    authors="Yuqian Zhou and co-authors, Image Restoration for Under-Display Camera, CVPR 2021",
    license="research use only",
    rehostable=False,
)
_ROLE_DIRECTORIES = RoleDirectories(gt=["hq"], lq=["lq"])


def find_pairs(files: list[SourceFile], options: ReadOptions) -> list[SourcePair]:
    """Return the Zhou-S pairs among `files`, or none if they have another layout."""
    return _find_image_pairs(files) + _find_stacked_pairs(files)


def _find_image_pairs(files: list[SourceFile]) -> list[SourcePair]:
    """Return the pairs that have one image file per frame."""
    pairs = []
    for panel in ("poled", "toled"):
        files_by_role = _ROLE_DIRECTORIES.group_files(file for file in files if panel in file.casefolded_directory)
        for pair in match_files(files_by_role, partial(ImageReader, linear=True), CREDIT):
            pairs.append(replace(pair, id=f"{panel}_{pair.id}"))
    return pairs


def _find_stacked_pairs(files: list[SourceFile]) -> list[SourcePair]:
    """Return the pairs in MATLAB stacks, such as poled_val_display.mat (inputs) and poled_val_gt.mat."""
    stacks = {file.stem.casefold(): file for file in files if file.suffix == ".mat"}
    pairs = []
    for stem, stack in stacks.items():
        match = re.fullmatch(r"([pt]oled)_(val|test)_(display|gt)", stem)
        if not match:
            continue
        panel, split_word, role_word = match.groups()
        if role_word == "display":
            gt_stack = stacks.get(f"{panel}_{split_word}_gt")
            pairs += _match_stacks(panel, SPLIT_NAMES[split_word], stack, gt_stack)
        elif f"{panel}_{split_word}_display" not in stacks:
            raise stack.make_error(f"its inputs, {panel}_{split_word}_display.mat, are missing; add that file")
    return pairs


def _match_stacks(panel: str, split: str, lq_stack: SourceFile, gt_stack: SourceFile | None) -> list[SourcePair]:
    inputs = MatStackReader.create_readers(lq_stack)
    gts = MatStackReader.create_readers(gt_stack) if gt_stack else None
    if gts and len(gts) != len(inputs):
        raise lq_stack.make_error(f"it has {len(inputs)} images, but its GT file has {len(gts)}")
    return [
        SourcePair(
            id=f"{panel}_{lq.index + 1}",
            split=split,
            lq=lq,
            gt=gts[lq.index] if gts else None,
            is_aligned=True,
            credits=(CREDIT,),
            index=lq.index,
        )
        for lq in inputs
    ]
