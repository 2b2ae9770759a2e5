"""Matching the pairs of the sources with those of the dataset, and merging each match into one planned pair."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.ids import normalize_filename
from udcsit_datasets.format.scene_column import SCENE_COLUMN

from ..sources.model import SourcePair
from .origins import OriginRules
from .pair import DatasetState, Pair, PairChange, PlannedPair, StoredPair


@dataclass(frozen=True)
class SourceFingerprint:
    """What identifies a source's pair before its row is built."""

    id: str
    splits: Collection[object]
    """The splits that its directory and its annotation records name."""
    source_hash: str
    content_hash: str = ""
    """The hash of its pixels and levels, or "" if it is unknown."""
    variant_hashes: Collection[str] = ()
    """The source hashes of the same pair without its GT, or with another PSF, as far as the source has those files."""
    stale_content_hashes: Collection[str] = ()
    """The content hashes that were recorded for these files, and that the current readers do not reproduce."""

    def has_source_files(self, pair: Pair) -> bool:
        """Return whether the source has the files that `pair` was built from."""
        return bool(pair.source_hash) and pair.source_hash in (self.source_hash, *self.variant_hashes)

    def is_identical_to(self, pair: Pair) -> bool:
        """Return whether the source has the pixels of `pair`, or exactly its files and they still produce its row."""
        has_same_files = bool(pair.source_hash) and self.source_hash == pair.source_hash
        return self._has_same_content(pair) or (has_same_files and not self._is_stale(pair))

    def can_reproduce(self, pair: Pair) -> bool:
        """Return whether the source produces the pixels and levels of `pair` under the settings recorded for it."""
        return self._has_same_content(pair) or (self.has_source_files(pair) and not self._is_stale(pair))

    def _has_same_content(self, pair: Pair) -> bool:
        return bool(self.content_hash) and self.content_hash == pair.result.content_hash

    def _is_stale(self, pair: Pair) -> bool:
        return pair.result.content_hash in self.stale_content_hashes


class MatchType(Enum):
    """The relation between a source's pair and a dataset's pair that has the same id."""

    IDENTICAL = auto()
    """The same files, or files that produce the same pixels."""
    VARIANT = auto()
    """The pair's own files, from which the build now produces a different row."""
    NAME_ONLY = auto()
    """Different pixels under the same name."""


@dataclass(frozen=True)
class Match:
    """The dataset's pair that a source's pair corresponds to."""

    pair: PlannedPair
    match_type: MatchType

    @property
    def is_same_pair(self) -> bool:
        """Whether more than the name matches."""
        return self.match_type is not MatchType.NAME_ONLY


def match_pairs(pairs: Sequence[PlannedPair], fingerprints: Sequence[SourceFingerprint]) -> list[Match | None]:
    """Return the match of each fingerprint among the pairs that have its id. A pair is matched at most once."""
    pairs_by_id = _group_by_id(pairs)

    def is_identical_in_same_split(fingerprint: SourceFingerprint, pair: Pair) -> bool:
        return fingerprint.is_identical_to(pair) and is_in_same_split(fingerprint, pair)

    def is_in_same_split(fingerprint: SourceFingerprint, pair: Pair) -> bool:
        return pair.split in fingerprint.splits

    def is_in_compatible_split(fingerprint: SourceFingerprint, pair: Pair) -> bool:
        if fingerprint.splits:
            return not pair.known_splits.isdisjoint(fingerprint.splits)
        return len(pairs_by_id[normalize_filename(fingerprint.id)]) == 1 or pair.split == "train"

    # In order of decreasing certainty. Each rule is applied to all fingerprints before the next one.
    rules = (
        (is_identical_in_same_split, MatchType.IDENTICAL),
        (SourceFingerprint.is_identical_to, MatchType.IDENTICAL),
        (SourceFingerprint.has_source_files, MatchType.VARIANT),
        (is_in_same_split, MatchType.NAME_ONLY),
        (is_in_compatible_split, MatchType.NAME_ONLY),
    )
    matches: list[Match | None] = [None] * len(fingerprints)
    matched_pairs = set()
    candidates = [pairs_by_id[normalize_filename(fingerprint.id)] for fingerprint in fingerprints]
    for is_match, match_type in rules:
        for index, fingerprint in enumerate(fingerprints):
            if matches[index]:
                continue
            for pair in candidates[index]:
                if pair not in matched_pairs and is_match(fingerprint, pair):
                    matches[index] = Match(pair, match_type)
                    matched_pairs.add(pair)
                    break
    return matches


def find_possible_matches(
    pairs: Sequence[PlannedPair], fingerprints: Sequence[SourceFingerprint]
) -> Iterator[tuple[int, PlannedPair]]:
    """Yield the index of each fingerprint whose files are unknown, with each pair whose pixels they may produce.

    Only building the row can confirm such a match.
    """
    matches = match_pairs(pairs, fingerprints)
    identified_pairs = {match.pair for match in matches if match and match.is_same_pair}
    unhashed_pairs = [pair for pair in pairs if pair.row and not pair.source_hash and pair not in identified_pairs]
    unhashed_pairs_by_id = _group_by_id(unhashed_pairs)
    for index, (fingerprint, match) in enumerate(zip(fingerprints, matches, strict=True)):
        if match and match.is_same_pair:
            continue
        candidates = [match.pair] if match and match.pair.row else []
        candidates += unhashed_pairs_by_id[normalize_filename(fingerprint.id)]
        for pair in dict.fromkeys(candidates):
            yield index, pair


def _group_by_id(pairs: Sequence[PlannedPair]) -> defaultdict[str, list[PlannedPair]]:
    pairs_by_id = defaultdict(list)
    for pair in pairs:
        pairs_by_id[normalize_filename(pair.id)].append(pair)
    return pairs_by_id


def merge_datasets(
    output_state: DatasetState[StoredPair], source_states: Sequence[DatasetState[StoredPair]], is_output_a_source: bool
) -> DatasetState[PlannedPair]:
    """Merge the built datasets among the sources into the output dataset."""
    pairs = [PlannedPair.from_stored(pair, pair, is_output_a_source) for pair in output_state.pairs]
    pairs_from_sources: set[PlannedPair] = set()
    for source_state in source_states:
        incoming_pairs = [PlannedPair.from_stored(pair) for pair in source_state.pairs]
        fingerprints = [
            SourceFingerprint(pair.id, pair.known_splits, pair.source_hash, pair.result.content_hash)
            for pair in incoming_pairs
        ]
        updated = {}
        added = []
        for incoming, match in zip(incoming_pairs, match_pairs(pairs, fingerprints), strict=True):
            if match is None:
                added.append(incoming)
                continue
            existing = match.pair
            has_both_hashes = incoming.source_hash and existing.source_hash
            if match.match_type is MatchType.IDENTICAL or (incoming.is_excluded and not has_both_hashes):
                updated[existing] = _merge_copies(existing, incoming)
            elif incoming.row:
                if existing in pairs_from_sources:
                    raise _create_conflict_error(existing, incoming)
                updated[existing] = _replace_pair(existing, incoming)
        pairs_from_sources.update(updated.values(), added)
        pairs = [updated.get(pair, pair) for pair in pairs] + added
    states = (output_state, *source_states)
    pending_annotations = [record for state in states for record in state.pending_annotations]
    multi_split_keys = frozenset(key for state in states for key in state.multi_split_keys)
    return DatasetState(pairs, pending_annotations, multi_split_keys)


def merge_source_pairs(
    pairs: Sequence[PlannedPair],
    source_pairs: Sequence[SourcePair],
    fingerprints: Sequence[SourceFingerprint],
    origin_rules: OriginRules,
) -> list[PlannedPair]:
    """Merge the pairs that the sources have as files, each of which has a fingerprint, into `pairs`."""
    matches = match_pairs(pairs, fingerprints)
    existing_pairs = [match.pair if match and match.is_same_pair else None for match in matches]
    is_new_name = [match is None for match in matches]
    origins = origin_rules.assign_origins(pairs, source_pairs, existing_pairs, is_new_name)
    updated = {}
    added = []
    for source, fingerprint, match, origin in zip(source_pairs, fingerprints, matches, origins, strict=True):
        incoming = PlannedPair(source.id, source.split, origin, source_hash=fingerprint.source_hash, source=source)
        if match is None:
            added.append(incoming)
            continue
        previous = match.pair.previous
        is_reproducible = previous is not None and _has_kernel(source, previous) and fingerprint.can_reproduce(previous)
        updated[match.pair] = _attach_files(match, incoming, is_reproducible)
    return [updated.get(pair, pair) for pair in pairs] + added


def _has_kernel(source_pair: SourcePair, pair: Pair) -> bool:
    """Return False if `pair` was simulated with a PSF or pattern file that this build was not given."""
    kernel_hash = dict(pair.origin.simulation).get("kernel_hash")
    return kernel_hash in (None, source_pair.simulation.get("kernel_hash"))


def _attach_files(match: Match, incoming: PlannedPair, is_reproducible: bool) -> PlannedPair:
    """Merge `incoming`, which has files, with its match. The existing result is kept only if it is still valid."""
    existing = match.pair
    if not match.is_same_pair and existing.row:
        if existing.previous is None:
            raise _create_conflict_error(existing, incoming)
        return _replace_pair(existing, incoming, is_reproducible)
    has_same_parameters = incoming.origin.row_parameters == existing.origin.row_parameters
    is_result_valid = match.match_type is MatchType.IDENTICAL and has_same_parameters
    is_replacement = existing.change.is_replacement or (not match.is_same_pair and existing.was_stored)
    return replace(
        incoming,
        id=existing.id,
        default_split=incoming.default_split or existing.default_split,
        annotations=existing.annotations,
        result=existing.result if is_result_valid else incoming.result,
        previous=existing.previous,
        change=PairChange(is_replacement=is_replacement, is_reproducible=is_reproducible),
    )


def _merge_copies(existing: PlannedPair, incoming: PlannedPair) -> PlannedPair:
    """Merge two datasets' copies of one pair. The row is that of `incoming`, unless the shift has changed since."""
    annotations = existing.annotations.merge_with(incoming.annotations)
    merged = replace(existing, annotations=annotations, change=replace(existing.change, is_in_sources=True))
    existing_row = existing.result.intact_row
    if incoming.row is None or (existing_row and incoming.result.shift != merged.shift):
        return merged
    is_same_row = existing_row is not None and existing_row.key == incoming.row.key
    row = existing_row if is_same_row else incoming.row
    return replace(
        merged,
        default_split=incoming.default_split,
        origin=replace(incoming.origin, credits=existing.origin.credits or incoming.origin.credits),
        source_hash=incoming.source_hash or existing.source_hash,
        result=replace(existing.result, row=row, alignment_failure=None, shift=incoming.result.shift),
    )


def _replace_pair(existing: PlannedPair, incoming: PlannedPair, is_reproducible: bool = False) -> PlannedPair:
    """Return `incoming` with the labels and the split of `existing`, whose shift and scene describe the old pixels."""
    inherited_annotations = existing.annotations.remove_fields("shift", SCENE_COLUMN)
    return replace(
        incoming,
        default_split=incoming.default_split or existing.default_split,
        annotations=inherited_annotations.merge_with(incoming.annotations),
        previous=existing.previous,
        change=PairChange(is_replacement=existing.was_stored, is_reproducible=is_reproducible),
    )


def _create_conflict_error(existing: PlannedPair, incoming: PlannedPair) -> UdcsitError:
    return UdcsitError(
        f"{incoming.location}: another source also has a pair {existing.id!r} in {existing.split}, "
        "with other pixels; rename one"
    )
