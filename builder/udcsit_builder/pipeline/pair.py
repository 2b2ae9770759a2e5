"""The pipeline's model of a pair.

A pair has three types. A `SourcePair` is the files that a source has for it. A `StoredPair` is what a built dataset
records about it. A `PlannedPair` is what the dataset will record after the build, and refers to the other two.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from udcsit_datasets.format.manifest import AnnotationValue, Credit, Manifest, OriginRecord, Subset
from udcsit_datasets.labels import ANNOTATION_COLUMNS

from ..sources.layouts import KNOWN_CREDITS
from ..sources.model import SourcePair
from ..sources.official import UDCSIT_CREDIT
from ..sources.tables.annotations import AnnotationRecord
from ..sources.tables.reader import normalize_id
from ..storage.reader import StoredDataset, StoredRow
from .settings import Settings

ROW_ALGORITHM_VERSION = 3
"""Increment this when the same files would produce a different row, so that the next build rebuilds its rows."""
DROPPED_REASON = "dropped by an override"
"""The exclusion reason of a dropped pair. Manifests store this text."""

type Shift = tuple[int, int] | None
"""The (dy, dx) that an annotation file sets, or None if the aligner measures it."""


class PairName(NamedTuple):
    """The split and the id, which together identify a pair in a dataset."""

    split: str
    id: str

    def __str__(self) -> str:
        return f"{self.split}/{self.id}"


@dataclass(frozen=True)
class Origin:
    """The credits, settings and row algorithm version of some pairs."""

    credits: tuple[Credit, ...] = ()
    settings: Settings = field(default_factory=Settings)
    simulation: tuple[tuple[str, Any], ...] = ()
    """The simulation options as (name, value) items. Empty unless the inputs are simulated."""
    algorithm_version: int = ROW_ALGORITHM_VERSION

    @classmethod
    def from_record(cls, record: OriginRecord) -> Self:
        """Create an origin from its record in a manifest."""
        simulation = tuple(record.settings.get("simulation", {}).items())
        return cls(tuple(record.credits), Settings.from_record(record.settings), simulation, record.recipe)

    @property
    def is_official(self) -> bool:
        """Whether the pairs are UDC-SIT's own, and not those of a twin."""
        return UDCSIT_CREDIT in self.credits and not any(credit.simulated for credit in self.credits)

    @property
    def row_parameters(self) -> tuple[object, ...]:
        """Everything in the origin that affects a row. Its `repr` is hashed into job keys."""
        return self.settings, self.simulation, self.algorithm_version, self.is_official


@dataclass(frozen=True)
class PairAnnotations:
    """The values that annotation files have set for one pair.

    A source's annotation file is read again at every build, and must not undo an override. So each overridden field
    keeps the values that it has overruled, and follows the source's file again only if that has a new value.
    """

    values: Mapping[str, AnnotationValue] = field(default_factory=dict)
    """The fields that are set, among the split, the labels, the scene, "drop" and "shift"."""
    overruled: Mapping[str, tuple[AnnotationValue, ...]] = field(default_factory=dict)
    """The overruled values of each overridden field. An empty tuple means that no source has set the field yet."""

    @classmethod
    def from_values(
        cls, values: Mapping[str, AnnotationValue], overruled: Mapping[str, Iterable[AnnotationValue]]
    ) -> Self:
        """Create annotations in canonical form, so that equal annotations are serialized identically."""
        sorted_values = {name: value for name, value in sorted(values.items()) if value is not None}
        sorted_overruled = {}
        for name in sorted(overruled):
            other_values = set(overruled[name]) - {values.get(name)}
            sorted_overruled[name] = tuple(sorted(other_values, key=repr))
        return cls(sorted_values, sorted_overruled)

    def to_pending_record(self, key: str) -> AnnotationRecord:
        """Return these annotations as a pending annotation record for the id `key`."""
        return AnnotationRecord(key, self.values, overruled=self.overruled)

    def remove_fields(self, *names: str) -> PairAnnotations:
        """Return a copy without the fields `names`."""
        values = {name: value for name, value in self.values.items() if name not in names}
        overruled = {name: value for name, value in self.overruled.items() if name not in names}
        return PairAnnotations(values, overruled)

    def merge_with(self, other: PairAnnotations) -> PairAnnotations:
        """Merge in another dataset's annotations. Of two overrides, the one that overruled the other is newer."""
        values = dict(self.values)
        overruled = {name: set(old_values) for name, old_values in self.overruled.items()}
        for name in other.values.keys() | other.overruled.keys():
            other_value = other.values.get(name)
            is_overruled_by_other = values.get(name) in other.overruled.get(name, ())
            if name not in overruled or (is_overruled_by_other and other_value not in overruled[name]):
                values[name] = other_value
            if name in other.overruled:
                overruled.setdefault(name, set()).update(other.overruled[name])
        return PairAnnotations.from_values(values, overruled)

    def apply_records(
        self,
        source_tables: Sequence[Sequence[AnnotationRecord]],
        overrides: Sequence[AnnotationRecord],
        default_split: str | None,
    ) -> PairAnnotations:
        """Apply the records of `source_tables`, of which later ones take precedence, and then `overrides`."""
        source_records: dict[str, list[AnnotationRecord]] = {}
        for table in source_tables:
            source_records |= _group_by_field(table)
        override_records = _group_by_field(overrides)
        values = dict(self.values)
        overruled = {name: set(old_values) for name, old_values in self.overruled.items()}
        for name in source_records.keys() | override_records.keys():
            source_values = {record.values[name] for record in source_records.get(name, ())}
            old_value = values.get(name)
            if name in override_records:
                new_value = _get_consistent_value(override_records[name], name)
                default_value = default_split if name == "split" else None
                previous_values = {old_value, default_value} - {None}
                overruled_values = (overruled.get(name, set()) | source_values | previous_values) - {new_value}
                values[name] = new_value
                if overruled_values or (new_value != old_value and not source_values):
                    overruled[name] = overruled_values
            elif overruled.get(name) == set():  # a source sets this overridden field for the first time
                if source_values == {old_value}:
                    del overruled[name]
                else:
                    overruled[name] = source_values
            else:
                ignored_values = overruled.get(name, set())
                new_records = [record for record in source_records[name] if record.values[name] not in ignored_values]
                if new_records:
                    values[name] = _get_consistent_value(new_records, name)
        return PairAnnotations.from_values(values, overruled)


def _group_by_field(records: Iterable[AnnotationRecord]) -> dict[str, list[AnnotationRecord]]:
    """Return, for each field name, the records that set it."""
    records_by_field = defaultdict(list)
    for record in records:
        for name in record.values:
            records_by_field[name].append(record)
    return records_by_field


def _get_consistent_value(records: list[AnnotationRecord], name: str) -> AnnotationValue:
    """Return the value of the field `name`. Raise UdcsitError if `records` disagree on it."""
    first = records[0]
    for record in records:
        if first.row and record.values[name] != first.values[name]:
            raise record.make_error(
                f"it disagrees with {first.row.table_name}, row {first.row.number}, about the {name} of {record.id}"
            )
    return first.values[name]


@dataclass(frozen=True)
class PairResult:
    """What an earlier build produced from a pair's files: a row, an alignment failure, or neither."""

    row: StoredRow | None = None
    alignment_failure: str | None = None
    """The reason why the aligner rejected the pair."""
    shift: Shift = None
    """The annotated shift under which the row or the failure was produced."""
    recorded_content_hash: str = ""
    """The row's content hash according to the manifest, which is known even if the row is lost."""

    @property
    def content_hash(self) -> str:
        """The hash of the row's pixels and levels, or "" if it is unknown."""
        return self.row.content_hash if self.row else self.recorded_content_hash

    @property
    def intact_row(self) -> StoredRow | None:
        """The row, unless its shard is corrupt."""
        return self.row if self.row and self.row.shard.is_intact else None


@dataclass(frozen=True, eq=False)
class Pair:
    """The base class of `StoredPair` and `PlannedPair`. Pairs are compared and hashed by identity."""

    id: str
    default_split: str | None
    """The split unless an annotation sets one: that of the pair's directory, or the one that it is stored in."""
    origin: Origin
    annotations: PairAnnotations = field(default_factory=PairAnnotations)
    source_hash: str = ""
    """The hash of the pair's source files, or "" if it is unknown."""
    result: PairResult = field(default_factory=PairResult)

    @cached_property
    def key(self) -> str:
        """The normalized id by which annotation records refer to the pair."""
        return normalize_id(self.id)

    @property
    def explicit_split(self) -> str | None:
        """The annotated split, or else `default_split`."""
        split = self.annotations.values.get("split")
        return split if isinstance(split, str) else self.default_split

    @property
    def split(self) -> str:
        """The split that the pair belongs to."""
        return self.explicit_split or "train"

    @property
    def known_splits(self) -> set[AnnotationValue]:
        """The current and the earlier splits, under any of which a source may have the pair."""
        return {self.explicit_split, self.default_split, *self.annotations.overruled.get("split", ())} - {None}

    @cached_property
    def name(self) -> PairName:
        """The split and the id."""
        return PairName(self.split, self.id)

    @cached_property
    def labels(self) -> dict[str, Any]:
        """The label indices and the scene. An unknown value is None."""
        return {name: self.annotations.values.get(name) for name in ANNOTATION_COLUMNS}

    @property
    def shift(self) -> Shift:
        """The annotated shift."""
        shift = self.annotations.values.get("shift")
        return shift if isinstance(shift, tuple) else None

    @property
    def row(self) -> StoredRow | None:
        """The existing row, if there is one."""
        return self.result.row

    @property
    def is_dropped(self) -> bool:
        """Whether the `drop` column of an annotation file excludes the pair."""
        return bool(self.annotations.values.get("drop"))

    @property
    def exclusion_reason(self) -> str | None:
        """The reason why the pair is recorded but not stored, or None if it is stored."""
        return DROPPED_REASON if self.is_dropped else self.result.alignment_failure

    @property
    def is_excluded(self) -> bool:
        """Whether the pair is recorded but not stored."""
        return bool(self.exclusion_reason)


class StoredPair(Pair):
    """A pair as a built dataset records it. It has no row if it is excluded, or if corruption has destroyed the row."""


@dataclass(frozen=True)
class PairChange:
    """How a planned pair relates to the sources and to the stored pair that it succeeds."""

    is_in_sources: bool = True
    is_replacement: bool = False
    """Whether it is an unrelated pair under the stored pair's id."""
    is_reproducible: bool = False
    """Whether its files can produce the stored pair's pixels and levels again."""
    is_drop_requested: bool = False
    """Whether an override that was given to this build drops it."""


@dataclass(frozen=True, eq=False)
class PlannedPair(Pair):
    """A pair as the dataset will record it after the build."""

    source: SourcePair | None = None
    """Its files, if a source has them."""
    previous: StoredPair | None = None
    """The pair of the output dataset that it succeeds."""
    change: PairChange = field(default_factory=PairChange)

    @classmethod
    def from_stored(cls, pair: StoredPair, previous: StoredPair | None = None, is_in_sources: bool = True) -> Self:
        """Create a planned pair that copies `pair`, which may belong to the output dataset or to a source dataset."""
        return cls(
            pair.id,
            pair.default_split,
            pair.origin,
            pair.annotations,
            pair.source_hash,
            pair.result,
            previous=previous,
            change=PairChange(is_in_sources),
        )

    def clear_result(self) -> Self:
        """Return a copy without the row and the alignment failure, which has to be built from its files."""
        return replace(self, result=replace(self.result, row=None, alignment_failure=None))

    @property
    def was_stored(self) -> bool:
        """Whether the output dataset stored the pair before this build."""
        return self.previous is not None and not self.previous.is_excluded

    @property
    def discards_pixels(self) -> bool:
        """Whether the build would discard stored pixels or levels that the pair's files cannot produce again."""
        if self.previous is None or self.previous.is_excluded:
            return False
        if self.change.is_reproducible or self.change.is_drop_requested:
            return False
        if self.is_dropped:
            return True
        if self.row:
            return self.row.content_hash != self.previous.result.content_hash
        return self.source is not None

    @property
    def location(self) -> str:
        """The input file or the dataset that the pair comes from, for messages."""
        if self.source:
            return self.source.lq.source_file.name
        if self.row:
            return f"{self.row.shard.directory}: pair {self.name}"
        return f"pair {self.name}"


@dataclass(frozen=True)
class DatasetState[PairType: Pair]:
    """A dataset's pairs, including the excluded ones, and its pending annotations."""

    pairs: Sequence[PairType] = ()
    pending_annotations: Sequence[AnnotationRecord] = ()
    multi_split_keys: frozenset[str] = frozenset()
    """The keys of the ids that occur in several splits."""
    subsets: Sequence[Subset] = ()


def read_dataset_state(dataset: StoredDataset) -> DatasetState[StoredPair]:
    """Read the pairs and the pending annotations of a built dataset."""
    manifest = dataset.revision.manifest
    origins = [Origin.from_record(record) for record in dataset.read_origins(KNOWN_CREDITS)]
    rows = {(shard.split, row.values["id"]): row for shard in dataset.shards for row in shard.rows}
    failures = {(pair.split, pair.id): pair.reason for pair in manifest.left_out if pair.reason != DROPPED_REASON}
    pairs = []
    for record in dataset.pair_records:
        name = (record.split, record.id)
        labels = {
            label: int(value) if isinstance(value, bool) else value
            for label, value in dataset.labels.get(name, {}).items()
            if value is not None
        }
        annotations = PairAnnotations.from_values(record.cells | labels, record.overruled)
        recorded_shift = record.cells.get("shift")
        shift = recorded_shift if isinstance(recorded_shift, tuple) else None
        result = PairResult(rows.get(name), failures.get(name), shift, record.content)
        origin = origins[record.origin]
        pairs.append(StoredPair(record.id, record.split, origin, annotations, record.source_hash, result))
    pending = [AnnotationRecord(record.id, record.cells, overruled=record.overruled) for record in manifest.awaited]
    keys = [pair.key for pair in pairs] + [record.key for record in pending]
    return DatasetState(pairs, pending, frozenset(find_duplicates(keys)), manifest.subsets)


def find_multi_split_keys(manifest: Manifest, stored_names: Iterable[tuple[str, str]]) -> set[str]:
    """Return the keys of the ids that occur in several splits, whose annotation records must name the split.

    Args:
        manifest: The dataset's manifest.
        stored_names: The split and the id of each stored pair.
    """
    names = list(stored_names)
    names += [(pair.split, pair.id) for pair in manifest.left_out]
    names += [(str(record.cells["split"]), record.id) for record in manifest.awaited if "split" in record.cells]
    distinct_names = {(split, normalize_id(pair_id)) for split, pair_id in names}
    return find_duplicates(key for _, key in distinct_names)


def find_duplicates(keys: Iterable[str]) -> set[str]:
    """Return the values that occur more than once in `keys`."""
    return {key for key, count in Counter(keys).items() if count > 1}


def get_review_images_key(source_hash: str, split: str, pair_id: str) -> str:
    """Return the key of an excluded pair's review images: its source hash, or its name if none is recorded."""
    return source_hash or f"{split}/{pair_id}"
