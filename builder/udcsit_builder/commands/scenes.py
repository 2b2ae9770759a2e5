"""`udcsit scenes`: the groups of pairs that show the same view, and new splits that keep each group together."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from udcsit_datasets.errors import UdcsitError, format_truncated_list
from udcsit_datasets.format.ids import get_natural_sort_key
from udcsit_datasets.format.manifest import PREVIEW_CONFIG, Manifest
from udcsit_datasets.format.scene_column import SceneOverlap, Scenes, read_scenes
from udcsit_datasets.io.markup import collapse_whitespace
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.io.shards import map_split
from udcsit_datasets.labels import LABELS, read_label_indices

from ..analysis.resplit import assign_stratified_splits
from ..analysis.scene_matching import find_overlapping_images, label_connected_scenes
from ..pipeline.pair import find_multi_split_keys
from ..sources.tables.annotations import OFFICIAL_SPLITS, encode_csv
from ..sources.tables.reader import normalize_id
from ..storage.previews import get_jpeg_column

_MAX_SCENE_STEM_LENGTH = 180


@dataclass(frozen=True)
class SceneGrouping:
    """The scenes of a dataset's pairs.

    Attributes:
        ids: The id of each pair.
        splits: The current split of each pair.
        scenes: The scene of each pair.
        new_splits: The proposed split of each pair, if new splits were requested.
        links: The pairs whose images overlap, as indices into these lists.
        merged_scenes: For each recorded scene into which other recorded scenes were merged, their names.
        has_repeated_ids: Whether an id occurs in several splits, so that an annotation file must name each split.
    """

    ids: list[str]
    splits: list[str]
    scenes: list[str]
    new_splits: list[str] | None
    links: list[tuple[int, int]]
    merged_scenes: dict[str, list[str]]
    has_repeated_ids: bool

    def compute_overlap(self, use_new_splits: bool = False) -> SceneOverlap:
        """Count the scenes that several splits contain. With `use_new_splits`, use the proposed splits, if any."""
        pair_splits = self.new_splits if use_new_splits and self.new_splits else self.splits
        scenes_by_split: dict[str, list[str]] = {split: [] for split in self.splits}
        for scene, split in zip(self.scenes, pair_splits, strict=True):
            scenes_by_split[split].append(scene)
        result = SceneOverlap.from_splits(scenes_by_split)
        assert result  # Every pair has a scene.
        return result

    def to_dict(self) -> dict[str, Any]:
        """Return the form that `udcsit scenes --json` prints."""
        columns = {"id": self.ids, "split": self.splits, "scene": self.scenes}
        if self.new_splits:
            columns["new_split"] = self.new_splits
        rows = zip(*columns.values(), strict=True)
        return {
            "overlap": asdict(self.compute_overlap()),
            "pairs": [dict(zip(columns, row, strict=True)) for row in rows],
            "links": self.links,
        }

    def to_annotation_file(self) -> bytes:
        """Return the CSV annotation file that applies the scenes and any new splits."""
        columns = {"Filename": self.ids, "Scene": self.scenes}
        if self.new_splits or self.has_repeated_ids:
            columns["Dataset"] = [OFFICIAL_SPLITS[split] for split in self.new_splits or self.splits]
        return encode_csv([list(columns), *zip(*columns.values(), strict=True)])


def find_scenes(
    revision: Revision, propose_splits: bool = False, seed: int = 0, progress: bool = False
) -> SceneGrouping:
    """Group a dataset's pairs into scenes. Pairs that the dataset records in one scene stay in one scene.

    Only previews are read: a pair's GT or, if it has none, its input.

    Args:
        revision: The dataset.
        propose_splits: Also compute new splits that keep each scene in one split.
        seed: The random seed of the new splits.
        progress: Show progress on stderr.
    """
    manifest = revision.manifest
    directory = revision.fetch_shards(split.preview for split in manifest.splits.values())
    table = pa.concat_tables(map_split(directory, manifest, name, PREVIEW_CONFIG) for name in manifest.splits)
    pair_ids = table["id"].to_pylist()
    splits = [name for name, split in manifest.splits.items() for _ in range(split.row_count)]
    repeated_ids = sorted(find_multi_split_keys(manifest, zip(splits, pair_ids, strict=True)))
    if propose_splits:
        _validate_resplit(manifest, repeated_ids)

    jpegs = compute.coalesce(get_jpeg_column(table, "gt"), get_jpeg_column(table, "lq"))
    links = find_overlapping_images(jpegs.to_pylist(), progress)
    recorded_scenes = read_scenes(table)
    representative_rows = {scene: row for row, scene in enumerate(recorded_scenes) if scene}
    recorded_links = [(row, representative_rows[scene]) for row, scene in enumerate(recorded_scenes) if scene]
    scene_indices = label_connected_scenes([*links, *recorded_links], len(pair_ids))
    scene_names = _assign_scene_names(scene_indices, pair_ids, recorded_scenes)

    merged_scenes = defaultdict(list)
    for recorded_scene, row in representative_rows.items():
        if scene_names[row] != recorded_scene:
            merged_scenes[scene_names[row]].append(recorded_scene)
    new_splits = _compute_new_splits(manifest, splits, scene_indices, table, seed) if propose_splits else None
    return SceneGrouping(pair_ids, splits, scene_names, new_splits, links, dict(merged_scenes), bool(repeated_ids))


def _assign_scene_names(scene_indices: np.ndarray, pair_ids: Sequence[str], recorded_scenes: Scenes) -> list[str]:
    """Return each pair's scene name: the first recorded name in its scene, or else one made from the first id."""
    rows = sorted(range(len(pair_ids)), key=lambda row: get_natural_sort_key(pair_ids[row]))
    names: dict[int, str] = {}
    for row in rows:
        if recorded_name := recorded_scenes[row]:
            names.setdefault(scene_indices[row], recorded_name)
    used_names = set(recorded_scenes)
    for row in rows:
        if scene_indices[row] not in names:
            name = _generate_scene_name(pair_ids[row], used_names)
            names[scene_indices[row]] = name
            used_names.add(name)
    return [names[scene_index] for scene_index in scene_indices]


def _generate_scene_name(pair_id: str, used_names: Collection[str | None]) -> str:
    """Return "scene-<id>", with the suffix "/2", "/3" and so on if that is in `used_names`."""
    stem = normalize_id(pair_id)[:_MAX_SCENE_STEM_LENGTH]
    base_name = "scene-" + collapse_whitespace(stem)
    name = base_name
    suffix = 1
    while name in used_names:
        suffix += 1
        name = f"{base_name}/{suffix}"
    return name


def _find_compatible_splits(manifest: Manifest) -> list[str]:
    """Return the splits that can exchange pairs: those with the first split's frame shape and `has_gt`."""
    first_split = next(iter(manifest.splits.values()))
    return [
        name
        for name, split in manifest.splits.items()
        if split.shape == first_split.shape and split.has_gt == first_split.has_gt
    ]


def _validate_resplit(manifest: Manifest, repeated_ids: Sequence[str]) -> None:
    if len(_find_compatible_splits(manifest)) < 2:
        raise UdcsitError("--resplit needs two splits with the same frame shape, of which both or neither has a GT")
    if repeated_ids:
        raise UdcsitError(
            "--resplit cannot move pairs whose ids repeat among the splits "
            f"({format_truncated_list(repeated_ids)}); rename the files"
        )


def _compute_new_splits(
    manifest: Manifest, splits: Sequence[str], scene_indices: np.ndarray, table: pa.Table, seed: int
) -> list[str]:
    """Reassign the pairs of the compatible splits by scene, keeping the splits' sizes and label frequencies."""
    split_names = _find_compatible_splits(manifest)
    split_sizes = [manifest.splits[name].row_count for name in split_names]
    new_splits = np.array(splits, object)
    is_movable = np.isin(new_splits, split_names)
    one_hot_columns = [
        indices[:, None] == range(len(LABELS[label])) for label, indices in read_label_indices(table).items()
    ]
    one_hot_labels = np.hstack(one_hot_columns)
    movable_scenes = scene_indices[is_movable]
    # A scene that also occurs in an incompatible split is kept out of training.
    is_held_out = np.isin(movable_scenes, scene_indices[~is_movable])
    split_indices = assign_stratified_splits(movable_scenes, one_hot_labels[is_movable], split_sizes, is_held_out, seed)
    new_splits[is_movable] = np.array(split_names, object)[split_indices]
    empty_splits = [name for name in split_names if name not in new_splits]
    if empty_splits:
        raise UdcsitError(
            f"--resplit would leave {format_truncated_list(empty_splits)} empty, since there are too few scenes"
        )
    return new_splits.tolist()
