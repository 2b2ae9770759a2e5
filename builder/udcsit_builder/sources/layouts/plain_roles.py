"""Role detection for the plain layout: whether each file is a GT or an input.

A role word may be in a directory name (GT/1.png), at the start or end of a stem (1_gt.png) or inside a stem
(1_GT_srgb.png). A file's base name is its stem without the role word. In order of precedence, the role comes from:

1. a directory that has a sibling of the opposite role;
2. the stem, if the same directory has a file with the opposite role and the same base name;
3. any other directory with a role word;
4. the stem alone, if rule 2 applied to some file or no file has a role otherwise.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from udcsit_datasets.format.ids import normalize_filename

from ..model import SourceFile
from ..names import (
    CONDITIONAL_GT_NAMES,
    ROLE_WORDS_BY_DIRECTORY_NAME,
    ROLES_BY_WORD,
    UNAMBIGUOUS_ROLE_WORDS,
    normalize_word,
)
from ..pairing import find_split

OPPOSITE_ROLES = {"gt": "lq", "lq": "gt"}

_ROLE_WORD_REGEX = "|".join([r"ground[\W_]truth", *ROLES_BY_WORD])
_PREFIX_PATTERN = re.compile(rf"(?P<word>{_ROLE_WORD_REGEX})([-_. ]+|(?=[0-9]))(?P<base_name>.*)", re.IGNORECASE)
_SUFFIX_PATTERN = re.compile(rf"(?P<base_name>.*?)(^|[-_. ]+|(?<=[0-9]))(?P<word>{_ROLE_WORD_REGEX})", re.IGNORECASE)
_INFIX_PATTERN = re.compile(
    rf"(^|[-_. ]+|(?<=[0-9]))(?P<word>{_ROLE_WORD_REGEX}|{'|'.join(CONDITIONAL_GT_NAMES)})(?=$|[-_. 0-9])",
    re.IGNORECASE,
)

type DirectoryParts = tuple[str, ...]
type _BaseNames = dict[str, str]
"""The base name of one file under each role that its stem suggests."""


class FileRole(NamedTuple):
    """The role of a file, and its stem without the word for that role."""

    role: str
    base_name: str


class _DirectoryRole(NamedTuple):
    """A role that one path component gives to a directory. Instances compare by precedence, field by field."""

    has_opposite_sibling: bool
    is_unambiguous: bool
    depth: int
    role: str


class _Infix(NamedTuple):
    """A role word at any position in a stem."""

    role_word: str
    role: str
    base_name: str


def rename_conditional_directories(sources: Sequence[Sequence[SourceFile]]) -> Sequence[Sequence[SourceFile]]:
    """Give a directory such as `Normal` a GT name in the files' `parts`, if its siblings include `Low` but no GT."""
    directories = {file.directory for source in sources for file in source}
    child_names = defaultdict(set)
    for directory in directories:
        for depth, name in enumerate(directory):
            child_names[directory[:depth]].add(normalize_word(name))

    def rename_component(parent: DirectoryParts, name: str) -> str:
        siblings = child_names[parent]
        required_sibling = CONDITIONAL_GT_NAMES.get(normalize_word(name))
        if required_sibling in siblings and "gt" not in map(ROLES_BY_WORD.get, siblings):
            return "high"  # ambiguous like "low", so that an enclosing GT or input directory takes precedence
        return name

    renamed = {
        directory: tuple(rename_component(directory[:depth], name) for depth, name in enumerate(directory))
        for directory in directories
    }
    if all(old == new for old, new in renamed.items()):
        return sources
    return [[replace(file, parts=(*renamed[file.directory], file.parts[-1])) for file in source] for source in sources]


def assign_roles(files: Sequence[SourceFile]) -> dict[SourceFile, FileRole]:
    """Return the role and the base name of every file that has a role.

    Raise UdcsitError if there is no GT, but a directory without a role appears to contain the GTs.
    """
    directory_roles = _find_directory_roles({file.directory for file in files})
    base_names = {file: _parse_affixes(file.stem) for file in files}
    base_names |= _find_infix_base_names(base_names, directory_roles)
    roles = _resolve_roles(base_names, directory_roles)
    if "gt" not in roles.values():
        _validate_no_unnamed_gt(roles.keys(), [file for file in files if file not in roles])
    return {file: FileRole(role, base_names[file].get(role, file.stem)) for file, role in roles.items()}


def _resolve_roles(
    base_names: Mapping[SourceFile, _BaseNames], directory_roles: Mapping[DirectoryParts, _DirectoryRole]
) -> dict[SourceFile, str]:
    """Apply the rules in the module's docstring. If a stem has two role words, the suffix takes precedence."""
    name_keys = {
        (file.directory, role, normalize_filename(base_name))
        for file, names_by_role in base_names.items()
        for role, base_name in names_by_role.items()
    }
    roles = {}
    unmatched_roles = {}
    has_pairs_by_stem = False
    for file, names_by_role in base_names.items():
        directory_role = directory_roles.get(file.directory)
        matched_roles = [
            role
            for role, base_name in names_by_role.items()
            if (file.directory, OPPOSITE_ROLES[role], normalize_filename(base_name)) in name_keys
        ]
        if directory_role and directory_role.has_opposite_sibling:
            roles[file] = directory_role.role
        elif matched_roles:
            roles[file] = matched_roles[-1]
            has_pairs_by_stem = True
        elif directory_role:
            roles[file] = directory_role.role
        elif names_by_role:
            unmatched_roles[file] = list(names_by_role)[-1]
    if roles and not has_pairs_by_stem:
        return roles  # next to GT and input directories, a file such as low_light.jpg is unrelated
    return roles | unmatched_roles


def _find_directory_roles(directories: Iterable[DirectoryParts]) -> dict[DirectoryParts, _DirectoryRole]:
    """Return the role with the highest precedence for every directory whose path has a role word."""
    role_words = {directory: _find_role_words(directory) for directory in directories}
    child_roles = defaultdict(set)
    for directory, words_by_depth in role_words.items():
        for depth, role_word in words_by_depth.items():
            child_roles[directory[:depth]].add(ROLES_BY_WORD[role_word])
    pair_parents = {parent for parent, roles in child_roles.items() if roles == {"gt", "lq"}}
    # A directory that contains both roles at any depth is a dataset, even if its name is a role word.
    dataset_directories = {parent[:length] for parent in pair_parents for length in range(1, len(parent) + 1)}

    directory_roles = {}
    for directory, words_by_depth in role_words.items():
        candidates = []
        for depth, role_word in words_by_depth.items():
            has_opposite_sibling = directory[:depth] in pair_parents
            if has_opposite_sibling or directory[: depth + 1] not in dataset_directories:
                is_unambiguous = role_word in UNAMBIGUOUS_ROLE_WORDS
                candidates.append(_DirectoryRole(has_opposite_sibling, is_unambiguous, depth, ROLES_BY_WORD[role_word]))
        if candidates:
            directory_roles[directory] = max(candidates)
    return directory_roles


def _find_role_words(directory: DirectoryParts) -> dict[int, str]:
    """Return the role words in the components of `directory`, by depth."""
    return {
        depth: ROLE_WORDS_BY_DIRECTORY_NAME[name]
        for depth, name in enumerate(map(normalize_word, directory))
        if name in ROLE_WORDS_BY_DIRECTORY_NAME
    }


def _parse_affixes(stem: str) -> _BaseNames:
    """Return the base names for a role word at the start of `stem`, and then for one at its end."""
    base_names = {}
    for pattern in (_PREFIX_PATTERN, _SUFFIX_PATTERN):
        if match := pattern.fullmatch(stem):
            role = ROLES_BY_WORD[normalize_word(match["word"])]
            base_names[role] = match["base_name"]
    return base_names


def _find_infix_base_names(
    base_names: Mapping[SourceFile, _BaseNames], directory_roles: Mapping[DirectoryParts, _DirectoryRole]
) -> dict[SourceFile, _BaseNames]:
    """Return the values that override `base_names` for stems such as 1_GT_srgb, or normal1 opposite low1.

    Such words are common in unrelated names, so they count only if they pair files that are otherwise unpaired.
    """
    # If some directories are paired by role, a stem cannot contradict the role of its directory.
    directories_take_precedence = any(role.has_opposite_sibling for role in directory_roles.values())
    infixes_by_file = {}
    words_by_key = defaultdict(set)
    for file in _find_unpaired_files(base_names, directory_roles):
        infixes = _parse_infixes(file.stem)
        if directories_take_precedence and file.directory in directory_roles:
            infixes = [infix for infix in infixes if infix.role == directory_roles[file.directory].role]
        infixes_by_file[file] = infixes
        for infix in infixes:
            words_by_key[find_split(file), normalize_filename(infix.base_name)].add(infix.role_word)

    matched_infixes = {}
    for file, infixes in infixes_by_file.items():
        for infix in infixes:
            other_words = words_by_key[find_split(file), normalize_filename(infix.base_name)]
            if any(_is_opposite_word(infix.role_word, other_word) for other_word in other_words):
                matched_infixes[file] = infix
    if not matched_infixes:
        return {}

    # Among such pairs, a file without a counterpart is a test input or an orphan GT.
    first_infixes = {file: infixes[0] for file, infixes in infixes_by_file.items() if infixes and not base_names[file]}
    selected_infixes = first_infixes | matched_infixes
    return {file: {infix.role: infix.base_name} for file, infix in selected_infixes.items()}


def _find_unpaired_files(
    base_names: Mapping[SourceFile, _BaseNames], directory_roles: Mapping[DirectoryParts, _DirectoryRole]
) -> list[SourceFile]:
    """Return the files that have no counterpart in their split by directory, prefix or suffix."""
    keys_by_file = {}
    for file, names_by_role in base_names.items():
        directory_role = directory_roles.get(file.directory)
        if directory_role and directory_role.has_opposite_sibling:
            base_name = names_by_role.get(directory_role.role, file.stem)
            candidates = [(directory_role.role, file.stem), (directory_role.role, base_name)]
        else:
            candidates = list(names_by_role.items())
        keys_by_file[file] = [(role, find_split(file), normalize_filename(name)) for role, name in candidates]
    all_keys = {key for keys in keys_by_file.values() for key in keys}
    return [
        file
        for file, keys in keys_by_file.items()
        if not any((OPPOSITE_ROLES[role], split, name) in all_keys for role, split, name in keys)
    ]


def _parse_infixes(stem: str) -> list[_Infix]:
    infixes = []
    for match in _INFIX_PATTERN.finditer(stem):
        role_word = normalize_word(match["word"])
        remainder = stem[: match.start()] + stem[match.end() :]
        infixes.append(_Infix(role_word, _get_role(role_word), remainder.lstrip("-_. ")))
    return infixes


def _get_role(role_word: str) -> str:
    return "gt" if role_word in CONDITIONAL_GT_NAMES else ROLES_BY_WORD[role_word]


def _is_opposite_word(first_word: str, second_word: str) -> bool:
    """Return whether two role words can name the two files of one pair."""
    if first_word in CONDITIONAL_GT_NAMES:
        return second_word == CONDITIONAL_GT_NAMES[first_word]
    if second_word in CONDITIONAL_GT_NAMES:
        return first_word == CONDITIONAL_GT_NAMES[second_word]
    return ROLES_BY_WORD[first_word] != ROLES_BY_WORD[second_word]


def _validate_no_unnamed_gt(inputs: Collection[SourceFile], unassigned_files: Iterable[SourceFile]) -> None:
    """Raise UdcsitError if a directory without a role has a file for each input of a sibling directory."""
    stems: dict[DirectoryParts, set[str]] = defaultdict(set)
    example_files = {}
    for file in (*inputs, *unassigned_files):
        # Stems are compared without their directory's name, so that Reference/reference1 matches input/input1.
        directory_word = normalize_word(file.directory[-1]) if file.directory else ""
        stems[file.directory].add(normalize_word(file.stem).replace(directory_word, ""))
        example_files[file.directory] = file

    def make_content_key(directory: DirectoryParts) -> tuple[DirectoryParts, frozenset[str]]:
        return directory[:-1], frozenset(stems[directory])

    input_directories = {file.directory for file in inputs}
    inputs_by_content = {make_content_key(directory): example_files[directory] for directory in input_directories}
    for directory in sorted(stems.keys() - input_directories):
        if lq := inputs_by_content.get(make_content_key(directory)):
            raise example_files[directory].make_error(
                f"its directory has a file for each input such as {lq.name}, but its name gives it no role. "
                "If it holds the GT, name it GT or list the pairs with --pairs; otherwise move it out of the source"
            )
