"""The `scene` column, and the overlap of scenes between splits.

A scene is a group of pairs that show one view. Training on one of them leaks information about the others.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

SCENE_COLUMN = "scene"
type Scenes = Sequence[str | None]
"""The scene of each pair, or None where it is unknown."""


def read_scenes(table: pa.Table) -> list[str | None]:
    """Return the scene of each row. All are None if `table` has no scene column."""
    if SCENE_COLUMN not in table.column_names:
        return [None] * len(table)
    return table[SCENE_COLUMN].to_pylist()


@dataclass(frozen=True)
class SceneOverlap:
    """Statistics of the scenes that splits have in common. The attribute names are keys of the JSON output.

    Attributes:
        scenes: The number of distinct scenes.
        crossing: The scenes that occur in more than one split.
        pairs: Pair counts by split: the `total`, those with an `unknown` scene, those whose scene is `shared` with
            another split, and those whose scene is `in_training`.
    """

    scenes: int
    crossing: list[str]
    pairs: dict[str, dict[str, int]]

    @classmethod
    def from_splits(cls, splits: Mapping[str, Scenes]) -> "SceneOverlap | None":
        """Compute the overlap of `splits`, or return None if no scene is known."""
        split_counts = Counter(scene for scenes in splits.values() for scene in set(scenes) if scene)
        if not split_counts:
            return None
        shared_scenes = {scene for scene, split_count in split_counts.items() if split_count > 1}
        training_scenes = _get_training_scenes(splits)
        pair_counts = {
            name: {
                "total": len(scenes),
                "unknown": scenes.count(None),
                "shared": sum(scene in shared_scenes for scene in scenes),
                "in_training": sum(scene in training_scenes for scene in scenes),
            }
            for name, scenes in splits.items()
        }
        return cls(len(split_counts), sorted(shared_scenes), pair_counts)

    def format_lines(self) -> list[str]:
        """Format the statistics as sentences. The dataset card stores this text."""
        sentences = [f"Scenes: {self.scenes:,}, with {len(self.crossing):,} in more than one split."]
        for name, counts in self.pairs.items():
            if name == "train" or not self.crossing:
                continue
            sentence = f"{counts['shared']:,} of the {counts['total']:,} {name} pairs share a scene with another split"
            if "train" in self.pairs:
                sentence += f", {counts['in_training']:,} of them with training"
            sentences.append(f"{sentence}.")
        if unknown_count := sum(counts["unknown"] for counts in self.pairs.values()):
            sentences.append(f"Pairs whose scene is not known: {unknown_count:,}.")
        return sentences


def find_unseen_scenes(splits: Mapping[str, Scenes]) -> list[str] | None:
    """Return the scenes that the train split lacks, or None unless the scene of every training pair is known.

    A training pair without a scene may show any of the others.
    """
    training_scenes = _get_training_scenes(splits)
    if not training_scenes or None in splits["train"]:
        return None
    all_scenes = {scene for scenes in splits.values() for scene in scenes if scene}
    return sorted(all_scenes - training_scenes)


def _get_training_scenes(splits: Mapping[str, Scenes]) -> set[str]:
    return {scene for scene in splits.get("train", ()) if scene}
