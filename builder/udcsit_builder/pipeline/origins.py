"""The rules that assign settings and credits to the pairs of the sources."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from udcsit_datasets.errors import UdcsitError, format_truncated_list
from udcsit_datasets.format.manifest import UNKNOWN_LICENSE, Credit, join_licenses

from ..sources.layouts import KNOWN_CREDITS
from ..sources.model import SourcePair
from ..sources.official import UDCSIT_CREDIT
from ..sources.saved_dataset import is_unverified
from .pair import Origin, PlannedPair
from .settings import Settings

NOT_STATED = "not stated"
"""The `authors` of a credit for which the user named none."""


def get_most_common_settings(origins: Iterable[Origin], default: Settings) -> Settings:
    """Return the settings of the most common origin, or `default` if `origins` is empty."""
    most_common = Counter(origins).most_common(1)
    if not most_common:
        return default
    origin, _ = most_common[0]
    return origin.settings


def has_official_pairs(pairs: Iterable[PlannedPair]) -> bool:
    """Return whether any of `pairs` is one of UDC-SIT's own."""
    return any(origin.is_official for origin in {pair.origin for pair in pairs})


@dataclass(frozen=True)
class OriginRules:
    """The facts about a build, other than its pairs, that determine the origins."""

    explicit_settings: Mapping[str, Any]
    """The settings that the user has given."""
    default_settings: Settings
    has_official_files: bool
    """Whether UDC-SIT's annotation file or archive came with the sources."""
    resembles_official: Sequence[bool]
    """For each source pair, whether it has UDC-SIT's shape and one of its ids."""

    def assign_origins(
        self,
        dataset_pairs: Sequence[PlannedPair],
        source_pairs: Sequence[SourcePair],
        existing_pairs: Sequence[PlannedPair | None],
        is_new_name: Sequence[bool],
    ) -> list[Origin]:
        """Return the origin of each source pair.

        An existing pair keeps its origin. A new one follows the existing pairs of its source, or else gets the
        dataset's most common settings. `explicit_settings` apply to both.

        Args:
            dataset_pairs: The pairs of the output dataset and of the source datasets.
            source_pairs: The pairs that the sources have as files.
            existing_pairs: For each source pair, the dataset's pair that has the same files or pixels, if any.
            is_new_name: For each source pair, whether it matches no pair of the dataset even by name.
        """
        origins_by_source: dict[str, list[Origin]] = {source_pair.source: [] for source_pair in source_pairs}
        for source_pair, existing in zip(source_pairs, existing_pairs, strict=True):
            if existing:
                origins_by_source[source_pair.source].append(existing.origin)
        dataset_settings = get_most_common_settings((pair.origin for pair in dataset_pairs), self.default_settings)
        source_settings = {}
        source_credits = {}
        for source, source_origins in origins_by_source.items():
            source_settings[source] = get_most_common_settings(source_origins, dataset_settings)
            source_credits[source] = _get_shared_credits(source_origins)
        is_official_dataset = has_official_pairs(dataset_pairs)
        apply_explicit_settings = cache(lambda settings: settings.apply_explicit_settings(self.explicit_settings))

        origins = []
        for index, source_pair in enumerate(source_pairs):
            existing = existing_pairs[index]
            settings = existing.origin.settings if existing else source_settings[source_pair.source]
            credits = self._select_credits(
                source_pair,
                existing,
                inherited=existing.origin.credits if existing else source_credits[source_pair.source],
                resembles_official=self.resembles_official[index],
                extends_official_dataset=is_official_dataset and is_new_name[index],
            )
            origins.append(Origin(credits, apply_explicit_settings(settings), tuple(source_pair.simulation.items())))
        return origins

    def _select_credits(
        self,
        source_pair: SourcePair,
        existing: PlannedPair | None,
        inherited: tuple[Credit, ...],
        resembles_official: bool,
        extends_official_dataset: bool,
    ) -> tuple[Credit, ...]:
        """Return the credits of `source_pair`. `inherited` are those of `existing`, or else those of its source."""
        if source_pair.credits:
            user_credits = _get_user_credits(inherited) if existing and not source_pair.simulation else ()
            return _merge_credits(source_pair.credits, user_credits)
        if source_pair.is_aligned:  # a copy that states no credit for this pair, so it inherits none from its source
            return _merge_credits((), inherited) if existing else ()
        is_credited = bool(existing and inherited)
        if resembles_official and (extends_official_dataset or (self.has_official_files and not is_credited)):
            return (UDCSIT_CREDIT,)
        if existing and not (existing.source_hash or resembles_official or self.has_official_files):
            # No source hash is recorded, and nothing in the files confirms the credit of a known dataset.
            return _get_user_credits(inherited)
        return inherited


def _get_user_credits(credits: tuple[Credit, ...]) -> tuple[Credit, ...]:
    """Return `credits` without those of the known datasets."""
    return tuple(credit for credit in credits if credit not in KNOWN_CREDITS)


def _get_shared_credits(origins: Iterable[Origin]) -> tuple[Credit, ...]:
    """Return the user's credits that all `origins` have, or none if they differ."""
    distinct_credits = {_get_user_credits(origin.credits) for origin in origins}
    return distinct_credits.pop() if len(distinct_credits) == 1 else ()


def _merge_credits(source_credits: tuple[Credit, ...], user_credits: tuple[Credit, ...]) -> tuple[Credit, ...]:
    """Merge by name, preferring `user_credits`. Keep an unverified credit only if there is no other."""
    verified_credits = [credit for credit in (*source_credits, *user_credits) if not is_unverified(credit)]
    credits_by_name = {credit.name: credit for credit in verified_credits or source_credits}
    return tuple(credits_by_name.values())


def apply_credit(pairs: Sequence[PlannedPair], credit: Credit) -> list[PlannedPair]:
    """Return `pairs` with the user's `credit` on those that it applies to. No known dataset loses its own credit."""
    selected_pairs = set(_select_pairs_to_credit(pairs, credit))

    @cache
    def update_origin(origin: Origin) -> Origin:
        replaced = next((existing for existing in origin.credits if existing.name == credit.name), credit)
        inherited_fields = {name: getattr(replaced, name) for name, value in credit if value in ("", NOT_STATED)}
        kept_credits = [
            existing
            for existing in origin.credits
            if existing is not replaced and (existing in KNOWN_CREDITS or existing.simulated)
        ]
        return replace(origin, credits=(*kept_credits, credit.model_copy(update=inherited_fields)))

    return [replace(pair, origin=update_origin(pair.origin)) if pair in selected_pairs else pair for pair in pairs]


def _select_pairs_to_credit(pairs: Sequence[PlannedPair], credit: Credit) -> list[PlannedPair]:
    """Return the first non-empty group of pairs, in order of precedence."""
    supplied = [pair for pair in pairs if pair.change.is_in_sources]
    with_files = [pair for pair in supplied if pair.source]
    with_user_files = [pair for pair in supplied if pair.source and not pair.source.is_aligned]
    # An export or a saved dataset carries each pair's credits, so its unlicensed pairs take precedence over the rest.
    groups = (
        [pair for pair in with_user_files if not _has_known_credit(pair)],
        [pair for pair in with_files if not pair.origin.credits],
        [pair for pair in with_files if not _is_licensed(pair)],
        [pair for pair in with_files if not _has_known_credit(pair)],
        with_files,
        [pair for pair in supplied if not pair.origin.credits],
        [pair for pair in supplied if not _is_licensed(pair)],
        [pair for pair in supplied if any(existing.name == credit.name for existing in pair.origin.credits)],
    )
    first_group = next((group for group in groups if group), supplied)
    return first_group if with_user_files else _filter_by_owner(first_group, credit)


def _filter_by_owner(pairs: list[PlannedPair], credit: Credit) -> list[PlannedPair]:
    """Return the pairs that `credit` corrects. Among several owners, those of `credit.authors`, who must be one."""
    pairs_by_owner = defaultdict(list)
    for pair in pairs:
        for existing in _get_user_credits(pair.origin.credits):
            is_simulator_credit = existing.simulated and not existing.license
            if not (is_unverified(existing) or is_simulator_credit):
                pairs_by_owner[existing.authors].append(pair)
    if len(pairs_by_owner) < 2:
        return pairs
    if credit.authors not in pairs_by_owner:
        raise UdcsitError(
            f"the pairs have several owners ({format_truncated_list(map(repr, pairs_by_owner))}), "
            "and one credit would replace all. "
            "Name the one to correct with --authors, or give the files of the pairs to credit as a source too"
        )
    return pairs_by_owner[credit.authors]


def _has_known_credit(pair: PlannedPair) -> bool:
    return any(credit in KNOWN_CREDITS for credit in pair.origin.credits)


def _is_licensed(pair: PlannedPair) -> bool:
    return UNKNOWN_LICENSE not in join_licenses([pair.origin.credits]).split("; ")


def describe_replaced_credits(old_pairs: Sequence[PlannedPair], new_pairs: Sequence[PlannedPair]) -> list[str]:
    """Return a remark for each credit that `apply_credit` has removed from some pairs."""
    pair_counts: Counter[Credit] = Counter()
    for old, new in zip(old_pairs, new_pairs, strict=True):
        pair_counts.update(credit for credit in old.origin.credits if credit not in new.origin.credits)
    return [
        f"{count} get the given credit instead of {credit.authors} ({credit.license or UNKNOWN_LICENSE})"
        for credit, count in pair_counts.items()
    ]
