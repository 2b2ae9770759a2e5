"""The revision, credits and content digests that are stored in `DatasetInfo.description`.

`datasets` copies the description to every derived dataset, so this record outlives `map`, `filter` and `save_to_disk`.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa
import pydantic

from ..errors import UdcsitError
from ..labels import LABELS
from .encoding import to_hashable_row
from .ids import compute_digest
from .manifest import UNKNOWN_LICENSE, Credit, Manifest, Subset
from .scene_column import read_scenes

_UNKNOWN_CREDIT = Credit(name="Other pairs", authors="not stated", license=UNKNOWN_LICENSE, rehostable=True)
_ROW_DIGEST_COLUMNS = ("pixel_hash", "black_level", "white_level")
_SPLIT_DIGEST_COLUMNS = ("id", *_ROW_DIGEST_COLUMNS, "tone_map", *LABELS)
_PAIR_KEY_LENGTH = 12
"""In hexadecimal digits. The description is pickled with each loader, so it holds only a prefix of each digest."""


def compute_row_digest(row: Mapping[str, Any]) -> str:
    """Return a digest of a row's `pixel_hash`, `black_level` and `white_level`."""
    black_level = [float(level) for level in row["black_level"]]
    return compute_digest(row["pixel_hash"], black_level, float(row["white_level"]))


def compute_pair_keys(table: pa.Table) -> list[str]:
    """Return the key under which `CreditGroup` lists each row of `table`. It does not depend on the id."""
    rows = table.select(_ROW_DIGEST_COLUMNS).to_pylist()
    return [compute_row_digest(row)[:_PAIR_KEY_LENGTH] for row in rows]


def compute_split_digest(*tables: pa.Table) -> str:
    """Return a digest of the columns that scores depend on, or "" if one is missing. Row order does not affect it."""
    row_texts: list[str] = []
    for table in tables:
        if not set(_SPLIT_DIGEST_COLUMNS) <= set(table.column_names):
            return ""
        columns = [table[name].to_pylist() for name in _SPLIT_DIGEST_COLUMNS]
        rows = zip(*columns, read_scenes(table), strict=True)
        row_texts.extend(repr(to_hashable_row(row)) for row in rows)
    return compute_digest(sorted(row_texts))


class CreditGroup(pydantic.BaseModel, frozen=True):
    """The pairs that have the same credits, which may be empty."""

    credits: tuple[Credit, ...]
    pair_keys: str
    """The results of `compute_pair_keys`, separated by spaces."""


class Provenance(pydantic.BaseModel, frozen=True):
    """The part of a manifest that a dataset's description holds. `str` returns that description."""

    revision: str
    credits: list[Credit]
    credit_groups: list[CreditGroup] = []
    """Empty in a description that an earlier version wrote."""
    subsets: list[Subset] = []
    contents: dict[str, str] = {}
    """The result of `compute_split_digest` for each split."""
    unseen_scenes: list[str] | None = None
    maps_version: int = 1

    @classmethod
    def from_manifest(cls, manifest: Manifest, **tables: pa.Table) -> "Provenance":
        """Create the provenance of a revision.

        `tables` are the loaded splits, by name. The digests are computed from them if `manifest` has none.
        """
        split_digests = {name: split.content for name, split in manifest.splits.items() if split.content}
        if not split_digests:
            split_digests = {name: compute_split_digest(table) for name, table in tables.items()}
        credits = list(manifest.credits)
        if credits and UNKNOWN_LICENSE in manifest.license.split("; "):
            credits.append(_UNKNOWN_CREDIT)
        return cls(
            revision=manifest.revision,
            credits=credits,
            credit_groups=_group_by_credits(manifest, tables.values()),
            subsets=manifest.subsets,
            contents=split_digests,
            unseen_scenes=manifest.unseen_scenes,
            maps_version=manifest.maps_version,
        )

    @classmethod
    def parse_description(cls, description: str | None) -> list["Provenance"]:
        """Parse each distinct provenance line. There can be several, as `concatenate_datasets` joins descriptions."""
        lines = re.findall(r"^provenance: (\{.*\})$", description or "", re.MULTILINE)
        try:
            return [cls.model_validate_json(line) for line in dict.fromkeys(lines)]
        except pydantic.ValidationError as error:
            cause = error.errors()[0]["msg"]
            raise UdcsitError(
                f"the provenance line in the dataset's description is not valid ({cause}); load the original again"
            ) from None

    def __str__(self) -> str:
        return f"udcsit revision {self.revision}\nprovenance: {self.model_dump_json(exclude_defaults=True)}"


def collect_credits(provenances: Iterable[Provenance]) -> tuple[Credit, ...]:
    """Return the distinct credits of `provenances`, in order of first occurrence."""
    return tuple(dict.fromkeys(credit for provenance in provenances for credit in provenance.credits))


def collect_subsets(provenances: Iterable[Provenance]) -> list[Subset]:
    """Return the distinct subsets of `provenances`, in order of first occurrence."""
    return list(dict.fromkeys(subset for provenance in provenances for subset in provenance.subsets))


def _group_by_credits(manifest: Manifest, tables: Iterable[pa.Table]) -> list[CreditGroup]:
    """Group the keys of the stored pairs by credits. `tables` are read only if `manifest` has no pair records."""
    pair_keys: dict[tuple[Credit, ...], list[str]] = defaultdict(list)
    if manifest.format_spec.has_pair_records:
        for pair in manifest.pairs:
            if pair.content:
                credits = tuple(manifest.origins[pair.origin].credits)
                pair_keys[credits].append(pair.content[:_PAIR_KEY_LENGTH])
    else:
        for table in tables:
            if set(_ROW_DIGEST_COLUMNS) <= set(table.column_names):
                pair_keys[tuple(manifest.credits)] += compute_pair_keys(table)
    return [CreditGroup(credits=credits, pair_keys=" ".join(keys)) for credits, keys in pair_keys.items()]
