"""Selecting a subset of the sources' pairs, and describing it for the manifest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_integers
from udcsit_datasets.format.ids import get_natural_sort_key
from udcsit_datasets.format.manifest import SPLITS, Credit, Manifest, Subset
from udcsit_datasets.labels import (
    LABELS,
    UNKNOWN_INDEX,
    get_label_value,
    match_labels,
    parse_label_filter,
    sample_stratified_rows,
)

from .pair import PlannedPair

_SAMPLE_CANDIDATE_COUNT = 50


@dataclass(frozen=True)
class SubsetSelection:
    """The options `--split`, `--where`, `--limit` and `--seed`, which select a subset of the pairs."""

    split: str | None = None
    where: Mapping[str, Any] = field(default_factory=dict)
    limit: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.split is not None:
            validate_choice("split", self.split, SPLITS)
        validate_integers(1, limit=self.limit)
        validate_integers(0, seed=self.seed)
        parse_label_filter(self.where)  # raises UdcsitError for an unknown label or value

    @property
    def cli_arguments(self) -> list[str]:
        """The equivalent command-line arguments, which manifests store. Empty if every pair is selected."""
        arguments = []
        if self.split:
            arguments += ["--split", self.split]
        for label, indices in parse_label_filter(self.where).items():
            values = [
                "unknown" if index == UNKNOWN_INDEX else str(get_label_value(label, index)).lower() for index in indices
            ]
            arguments += ["--where", f"{label}={','.join(values)}"]
        if self.limit:
            arguments += ["--limit", str(self.limit), "--seed", str(self.seed)]
        return arguments

    def select_pairs(self, pairs: Sequence[PlannedPair]) -> set[PlannedPair]:
        """Return the selected pairs, which depend neither on the order of `pairs` nor on which have been built."""
        if not self.cli_arguments:
            return set(pairs)
        sorted_pairs = sorted(pairs, key=lambda pair: (pair.split, get_natural_sort_key(pair.id), pair.id))
        label_mask = match_labels(_get_label_columns(sorted_pairs), self.where)
        matching_pairs = [
            pair
            for pair, has_labels in zip(sorted_pairs, label_mask, strict=True)
            if has_labels and self.split in (None, pair.split)
        ]
        candidates = [pair for pair in matching_pairs if _is_storable(pair)]
        if not candidates:
            splits = ", ".join(split for split in SPLITS if any(pair.split == split for pair in pairs))
            raise UdcsitError(
                f"{' '.join(self.cli_arguments)} selects none of the {len(pairs):,} pairs, which are in {splits}"
            )
        if not self.limit or self.limit >= len(candidates):
            return set(matching_pairs)
        return _draw_stratified_sample(candidates, self.limit, self.seed)


def _draw_stratified_sample(pairs: Sequence[PlannedPair], sample_size: int, seed: int) -> set[PlannedPair]:
    """Return `sample_size` pairs in which each split and each label has about the same fraction as in `pairs`."""
    split_column = np.array([SPLITS.index(pair.split) for pair in pairs])
    columns = [split_column, *_get_label_columns(pairs).values()]
    rng = np.random.default_rng(seed)
    # Every sample keeps each combination of labels in proportion. The best of many also keeps each single label.
    samples = [sample_stratified_rows(columns, sample_size, rng) for _ in range(_SAMPLE_CANDIDATE_COUNT)]
    indicators = np.stack([column == value for column in columns for value in np.unique(column)], axis=1)
    sample_fractions = np.array([indicators[sample].mean(axis=0) for sample in samples])
    deviations = np.abs(sample_fractions - indicators.mean(axis=0))
    best_sample = samples[deviations.max(axis=1).argmin()]
    return {pairs[index] for index in best_sample}


def _is_storable(pair: PlannedPair) -> bool:
    """Count a pair that has files even if it is excluded, so that a second run selects what the first one did."""
    return pair.source is not None or not pair.is_excluded


def _get_label_columns(pairs: Sequence[PlannedPair]) -> dict[str, np.ndarray]:
    """Return the label indices of `pairs`, by label."""
    columns = {}
    for label in LABELS:
        indices = [pair.labels[label] for pair in pairs]
        columns[label] = np.array([UNKNOWN_INDEX if index is None else index for index in indices], int)
    return columns


def describe_subsets(
    selection: SubsetSelection,
    available_pairs: Sequence[PlannedPair],
    selected_pairs: set[PlannedPair],
    source_manifests: Iterable[Manifest],
    parent_revision_ids: Iterable[str],
) -> list[Subset]:
    """Return the sources' subsets that are still incomplete, and then that of `selection` if it omits any pair."""
    storable_pairs = [pair for pair in available_pairs if _is_storable(pair)]
    dataset_subsets = [(subset, set(manifest.credits)) for manifest in source_manifests for subset in manifest.subsets]
    file_subsets: dict[Subset, set[Credit]] = defaultdict(set)
    for pair in storable_pairs:
        if pair.source:
            for subset in pair.source.subsets:
                file_subsets[subset].update(pair.origin.credits)
    included_pairs = selected_pairs.intersection(storable_pairs)
    subsets = []
    for subset, credits in (*dataset_subsets, *file_subsets.items()):
        included_count = sum(credits.issuperset(pair.origin.credits) for pair in included_pairs)
        if included_count < subset.pairs:
            subsets.append(subset)
    if not selected_pairs.issuperset(storable_pairs):
        credit_names = dict.fromkeys(credit.name for pair in storable_pairs for credit in pair.origin.credits)
        parent_name = " + ".join(credit_names) or "its sources"
        parent_name += "".join(f", revision {revision_id}" for revision_id in parent_revision_ids)
        subsets.append(Subset(of=parent_name, pairs=len(storable_pairs), chosen_by=" ".join(selection.cli_arguments)))
    return list(dict.fromkeys(subsets))
