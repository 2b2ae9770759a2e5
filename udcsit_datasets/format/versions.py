"""The differences between format versions, as far as a reader needs them."""

from dataclasses import dataclass
from typing import Any

OLDEST_FORMAT_VERSION = 1
FORMAT_VERSION = 2
"""The version that the builder writes."""


@dataclass(frozen=True)
class FormatSpec:
    """What one format version lacks, compared with the current version.

    Attributes:
        missing_manifest_fields: The fields that its manifest lacks, in the form of pydantic's `exclude`. They have
            their defaults after loading. They are not serialized, so that the revision id does not change.
        has_pair_records: Whether its manifest lists `pairs` and `origins`. If not, all pairs have one origin, which
            consists of the manifest's `credits` and `settings`, and `implicit_row_algorithm_version`.
        implicit_row_algorithm_version: See `has_pair_records`.
        missing_encoding_columns: The attributes of `Encoding` that its shards have no column for.
    """

    missing_manifest_fields: dict[str, Any] | None = None
    has_pair_records: bool = True
    implicit_row_algorithm_version: int = 0
    missing_encoding_columns: tuple[str, ...] = ()


def get_format_spec(format_version: int) -> FormatSpec:
    """Return what `format_version` lacks. This is all that a reader knows about format 1."""
    if format_version != 1:
        return FormatSpec()
    return FormatSpec(
        missing_manifest_fields={
            "origins": True,
            "pairs": True,
            "awaited": True,
            "subsets": True,
            "unseen_scenes": True,
            "splits": {"__all__": {"compact", "content"}},
        },
        has_pair_records=False,
        implicit_row_algorithm_version=1,
        missing_encoding_columns=("colour_matrix",),
    )
