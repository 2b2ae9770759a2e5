"""Splits that compare UDC-SIT with Feng-S or a twin: as the paper used them, or matched for one model."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .errors import UdcsitError, validate_choice
from .io.pair_table import AS_PLANES_COLUMN, ArrayColumn, PairTable
from .labels import sample_stratified_rows, sample_systematically
from .loading import load_dataset

if TYPE_CHECKING:
    import datasets

type _SplitDict = dict[str, datasets.Dataset]

_MAX_VALIDATION_FRACTION = 0.12
"""No further scene is held out for validation once this fraction of Feng-S's training pairs is."""
_FENG_S_VIEW_SUFFIX = re.compile(r"_\d+k_fov.*")
"""The part of a Feng-S id that follows the scene's name."""


def comparison_splits(
    udcsit: "str | Path | datasets.DatasetDict",
    feng_s: "str | Path | datasets.DatasetDict",
    *,
    protocol: Literal["matched", "paper"] = "matched",
    seed: int = 0,
) -> "dict[str, datasets.DatasetDict]":
    """Create splits of UDC-SIT and Feng-S on which models can be trained and compared. No pixels are copied.

    Args:
        udcsit: The real dataset with all its splits, or its directory.
        feng_s: The synthetic dataset with all its splits, or its directory. It may be a twin of `udcsit`, which keeps
            its own validation split, and is matched by selecting the same pairs from both.
        protocol: "paper" leaves each dataset unchanged, and uses Feng-S's test split as its validation split too.
            "matched" gives both the same number of pairs in each split, and rows whose `lq` and `gt` are four Bayer
            planes in 0..1. No known scene is then in two splits, and UDC-SIT's labels keep their proportions. The
            test split is omitted unless both datasets have one with GT.
        seed: The seed with which "matched" selects pairs.

    Returns:
        The two datasets, under the keys "udcsit" and "feng_s".

    Raises:
        UdcsitError: If a required split is missing, or there are too few scenes to hold one out.

    Example:
        >>> splits = comparison_splits("udcsit", "feng-s")
        >>> splits["udcsit"].num_rows == splits["feng_s"].num_rows
        True
    """
    validate_choice("protocol", protocol, ("paper", "matched"))
    real = _load_splits(udcsit, "udcsit", ("train", "validation") if protocol == "matched" else ())
    synthetic = _load_splits(feng_s, "feng_s", ("train",))
    if protocol == "paper":
        keeps_validation_split = "validation" in synthetic and _is_twin(synthetic, real)
        if "test" in synthetic and not keeps_validation_split:
            synthetic = {"train": synthetic["train"], "validation": synthetic["test"], "test": synthetic["test"]}
    elif _is_twin(synthetic, real):
        real, synthetic = _match_twin(real, synthetic)
    else:
        real, synthetic = _match_splits(real, synthetic, np.random.default_rng(seed))

    from datasets import DatasetDict

    return {"udcsit": DatasetDict(real), "feng_s": DatasetDict(synthetic)}


def _load_splits(dataset: Any, argument_name: str, required_splits: tuple[str, ...]) -> _SplitDict:
    """Load `dataset` if it is a path, and validate that it has `required_splits`."""
    splits = load_dataset(dataset) if isinstance(dataset, str | Path) else dataset
    if not isinstance(splits, dict):
        raise UdcsitError(f"{argument_name} must be a path or a DatasetDict of all splits; got {type(splits).__name__}")
    if not set(required_splits) <= set(splits):
        raise UdcsitError(f"{argument_name} must have the splits {', '.join(required_splits)}; got {list(splits)}")
    return splits


def _is_twin(synthetic: _SplitDict, real: _SplitDict) -> bool:
    """Return whether the first pair that both have under one id also has the same GT in both."""
    real_gts = {pair_id: (column, row) for pair_id, column, row in _iterate_gts(real)}
    for pair_id, column, row in _iterate_gts(synthetic):
        if pair_id in real_gts:
            real_column, real_row = real_gts[pair_id]
            return np.array_equal(real_column[real_row], column[row])
    return False


def _iterate_gts(splits: _SplitDict) -> Iterator[tuple[str, ArrayColumn, int]]:
    """Yield the id, GT column and row index of each stored pair that has a GT. Of a stream, only the first is read."""
    for dataset in splits.values():
        tables = dataset.with_format("arrow")
        table = tables[:] if hasattr(dataset, "__len__") else next(iter(tables), None)
        if table is None:
            continue
        pairs = PairTable(table)
        if pairs.has_column("id") and pairs.has_column("gt"):
            for row, pair_id in enumerate(pairs.ids):
                yield pair_id, pairs.get_column("gt"), row


def _select_comparable_splits(real: _SplitDict, synthetic: _SplitDict) -> _SplitDict:
    """Return the real splits without scene overlap. The test split is omitted unless both datasets have one with GT."""
    split_names = ["train", "validation"]
    if all(
        "test" in splits and PairTable.from_dataset(splits["test"]).has_column("gt") for splits in (real, synthetic)
    ):
        split_names.append("test")
    return _remove_scene_overlap({name: real[name] for name in split_names}, "udcsit")


def _match_twin(real: _SplitDict, twin: _SplitDict) -> tuple[_SplitDict, _SplitDict]:
    """Return the pairs that a dataset and its twin have in the same split, formatted as model input."""
    matched_real = {}
    matched_twin = {}
    for name, real_split in _select_comparable_splits(real, twin).items():
        real_ids = PairTable.from_dataset(real_split).ids
        twin_ids = PairTable.from_dataset(twin[name]).ids if name in twin else []
        _, real_rows, twin_rows = np.intersect1d(real_ids, twin_ids, return_indices=True)
        if not len(real_rows):
            raise UdcsitError(f"the twin has none of the {name} pairs of udcsit; make it again with `udcsit simulate`")
        order = np.argsort(real_rows)
        matched_real[name] = _select_model_inputs(real_split, real_rows[order], name)
        matched_twin[name] = _select_model_inputs(twin[name], twin_rows[order], name)
    return matched_real, matched_twin


def _match_splits(real: _SplitDict, synthetic: _SplitDict, rng: np.random.Generator) -> tuple[_SplitDict, _SplitDict]:
    """Return both datasets with equally many pairs in each split, formatted as model input."""
    real = _select_comparable_splits(real, synthetic)
    synthetic_names = [name for name in ("train", "test") if name in synthetic]
    synthetic = _remove_scene_overlap({name: synthetic[name] for name in synthetic_names}, "feng_s")

    training_scenes = _shuffle_scenes(synthetic["train"], rng)
    held_out_count = _count_validation_scenes(training_scenes, len(real["validation"]))
    candidates = {
        "train": (synthetic["train"], training_scenes[held_out_count:]),
        "validation": (synthetic["train"], training_scenes[:held_out_count]),
    }
    if "test" in real:
        candidates["test"] = (synthetic["test"], _shuffle_scenes(synthetic["test"], rng))

    matched_real = {}
    matched_synthetic = {}
    for name, (synthetic_split, scenes) in candidates.items():
        candidate_rows = np.concatenate(scenes)
        pair_count = min(len(real[name]), len(candidate_rows))
        label_columns = list(PairTable.from_dataset(real[name]).labels.values())
        real_rows = sample_stratified_rows(label_columns, pair_count, rng)
        synthetic_rows = sample_systematically(candidate_rows, pair_count, rng)
        matched_real[name] = _select_model_inputs(real[name], real_rows, name)
        matched_synthetic[name] = _select_model_inputs(synthetic_split, synthetic_rows, name)
    return matched_real, matched_synthetic


def _remove_scene_overlap(splits: _SplitDict, argument_name: str) -> _SplitDict:
    """Return `splits` with each known scene kept only in the last split that has it."""
    disjoint_splits = {}
    later_scenes: set[str | None] = set()
    for name, dataset in reversed(splits.items()):
        scenes = PairTable.from_dataset(dataset).scenes
        rows = [row for row, scene in enumerate(scenes) if scene not in later_scenes]
        if not rows:
            raise UdcsitError(
                f"every {name} scene of {argument_name} is in a later split too; see `udcsit scenes --resplit`"
            )
        disjoint_splits[name] = dataset if len(rows) == len(dataset) else dataset.select(rows, keep_in_memory=True)
        later_scenes |= set(scenes) - {None}
    return {name: disjoint_splits[name] for name in splits}


def _shuffle_scenes(dataset: "datasets.Dataset", rng: np.random.Generator) -> list[np.ndarray]:
    """Return the row indices of each scene, with the scenes and their rows in random order.

    Two rows are in one scene if their Feng-S ids have the same scene name, or their `scene` values are equal.
    """
    from scipy.cluster.hierarchy import DisjointSet

    pairs = PairTable.from_dataset(dataset)
    names = [_FENG_S_VIEW_SUFFIX.sub("", pair_id) for pair_id in pairs.ids]
    name_by_scene = dict(zip(pairs.scenes, names, strict=True))
    name_sets = DisjointSet(names)
    for name, scene in zip(names, pairs.scenes, strict=True):
        if scene:
            name_sets.merge(name, name_by_scene[scene])
    rows_by_root = defaultdict(list)
    for row, name in enumerate(names):
        rows_by_root[name_sets[name]].append(row)
    scenes = [rows_by_root[root] for root in sorted(rows_by_root)]
    return [rng.permutation(scenes[index]) for index in rng.permutation(len(scenes))]


def _count_validation_scenes(scenes: list[np.ndarray], real_pair_count: int) -> int:
    """Return how many leading `scenes` to hold out to match a real validation split. At least one remains."""
    if len(scenes) < 2:
        raise UdcsitError(
            f"feng_s must have at least 2 training scenes, so that one can be held out; got {len(scenes)}"
        )
    cumulative_counts = np.cumsum([len(rows) for rows in scenes])
    target_count = min(real_pair_count, _MAX_VALIDATION_FRACTION * int(cumulative_counts[-1]))
    scene_count = int(np.searchsorted(cumulative_counts, target_count)) + 1
    return min(scene_count, len(scenes) - 1)


def _select_model_inputs(dataset: "datasets.Dataset", rows: np.ndarray, split: str) -> "datasets.Dataset":
    """Return `rows` of `dataset` as the split named `split`, whose frames are read as Bayer planes in 0..1."""
    from .huggingface.formats import apply_model_input_format
    from .huggingface.tables import add_flag_column

    pairs = PairTable.from_dataset(dataset)
    channel_count = pairs.shapes[0][0]
    if channel_count == 1:
        raise UdcsitError("protocol='matched' needs RGB or Bayer pairs; got frames with 1 channel")
    if AS_PLANES_COLUMN in dataset.column_names:
        raise UdcsitError(f"the {split} split is already matched; pass the datasets as `load_dataset` returns them")
    is_rgb = channel_count == 3
    common_encoding = pairs.encodings[0] if len(set(pairs.encodings)) == 1 else None
    selection = add_flag_column(dataset, AS_PLANES_COLUMN, is_rgb, split).select(rows, keep_in_memory=True)
    return apply_model_input_format(selection, common_encoding, as_planes=is_rgb)
