"""The plain layout, in which directory or file names identify the GT: GT/1.npy, hall/low/1.png or 1_sharp.tif.

UDC-SIT has this layout. `plain_roles` finds the role of each file, and this module forms the ids and the splits.
Two files are paired only by their names, never by their order.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from udcsit_datasets.format.ids import normalize_filename

from ..model import SourceFile, SourcePair
from ..names import is_role_or_split_name, parse_split
from ..pairing import find_split, match_files
from ..readers import dispatch
from .plain_roles import OPPOSITE_ROLES, DirectoryParts, FileRole, assign_roles, rename_conditional_directories


def find_pairs(sources: Sequence[Sequence[SourceFile]]) -> list[SourcePair]:
    """Return the pairs among the files of all `sources`. A pair's two files may be in different sources."""
    sources = rename_conditional_directories(sources)
    frame_files = [file for source in sources for file in source if file.suffix in dispatch.FRAME_SUFFIXES]
    roles = assign_roles(frame_files)

    ids = _derive_ids(roles)
    inferred_splits: dict[SourceFile, str | None] = {}
    for source in sources:
        source_ids = {file: ids[file] for file in source if file in ids}
        ids |= _disambiguate_ids(source_ids, roles)
        inputs = [file for file in source_ids if roles[file].role == "lq"]
        inferred_splits |= _infer_splits(inputs)

    files_by_role: dict[str, list[SourceFile]] = {"gt": [], "lq": []}
    for file, (role, _) in roles.items():
        files_by_role[role].append(file)
    pairs = match_files(files_by_role, dispatch.create_frame_reader, get_id=ids.__getitem__)
    return [replace(pair, split=pair.split or inferred_splits[pair.lq.source_file]) for pair in pairs]


def _derive_ids(roles: Mapping[SourceFile, FileRole]) -> dict[SourceFile, str]:
    """Return the id of every file: its stem without the role word, unless both files have the same stem.

    If the stem is only a role word, as in hall/gt.png, the id is the name of the scene directory.
    """
    stem_keys = {(role, find_split(file), normalize_filename(file.stem)) for file, (role, _) in roles.items()}
    ids = {}
    for file, (role, base_name) in roles.items():
        counterpart_key = (OPPOSITE_ROLES[role], find_split(file), normalize_filename(file.stem))
        pair_id = file.stem if counterpart_key in stem_keys else base_name
        if not pair_id:
            scene_path = _get_scene_path(file)
            pair_id = scene_path[-1] if scene_path else file.stem
        ids[file] = pair_id
    return ids


def _disambiguate_ids(ids: dict[SourceFile, str], roles: Mapping[SourceFile, FileRole]) -> dict[SourceFile, str]:
    """Prefix all `ids` of one source with their scene directories, as in hall_0001, if several scenes share an id."""
    scene_paths = {file: _get_scene_path(file) for file in ids}
    common_depth = _count_common_components(set(scene_paths.values()))
    prefixes = {file: scene_path[common_depth:] for file, scene_path in scene_paths.items()}

    # The inner key is the stat fingerprint, so that several links to one file do not collide.
    prefixes_by_key: dict[tuple[str, str | None, str], dict[str, DirectoryParts]] = defaultdict(dict)
    for file, pair_id in ids.items():
        key = (roles[file].role, find_split(file), normalize_filename(pair_id))
        prefixes_by_key[key].setdefault(file.stat_fingerprint, prefixes[file])
    prefix_sets = (set(prefixes_by_fingerprint.values()) for prefixes_by_fingerprint in prefixes_by_key.values())
    collisions = [prefix_set for prefix_set in prefix_sets if len(prefix_set) > 1]

    # A colliding file outside all scene directories is more likely a duplicate, which `match_files` reports.
    has_duplicate = any(() in prefix_set for prefix_set in collisions)
    if not collisions or has_duplicate:
        return ids
    return {file: "_".join([*prefixes[file], pair_id]) for file, pair_id in ids.items()}


def _get_scene_path(file: SourceFile) -> DirectoryParts:
    """Return the names of the ancestor directories of `file` that denote neither a role nor a split."""
    return tuple(name for name in file.directory if not is_role_or_split_name(name))


def _infer_splits(inputs: Sequence[SourceFile]) -> dict[SourceFile, str | None]:
    """Return, for the `inputs` of one source, the split of the nearest directory with a name such as `test_data`.

    A directory that contains all inputs names the entire source, so a name such as `my_test_shoot` is no split there.
    """
    common_depth = _count_common_components({file.directory for file in inputs})

    def infer_split(directory: DirectoryParts) -> str | None:
        for depth in reversed(range(len(directory))):
            if split := parse_split(directory[depth], allow_other_words=depth >= common_depth):
                return split
        return None

    return {file: infer_split(file.directory) for file in inputs}


def _count_common_components(directories: Iterable[DirectoryParts]) -> int:
    """Return the length of the longest common prefix of `directories`."""
    count = 0
    for names in zip(*directories, strict=False):
        if len(set(names)) > 1:
            break
        count += 1
    return count
