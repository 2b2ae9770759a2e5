"""Normalization, ordering and derivation of pair ids and file names."""

import hashlib
import re
import unicodedata

_MAX_STEM_BYTES = 250
"""File systems allow 255 bytes, including the suffix."""


def normalize_filename(name: str) -> str:
    """Normalize the case and Unicode form of a file name, which file systems treat inconsistently."""
    return unicodedata.normalize("NFC", name).casefold()


def get_natural_sort_key(text: str) -> list[str | int]:
    """Return a sort key that compares runs of digits as integers, so that "2" precedes "10"."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def compute_digest(*values: object) -> str:
    """Return 32 hexadecimal digits of the SHA-256 of `repr(values)`, which must be the same in every process."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def get_file_stem(pair_id: str) -> str:
    """Return the stem of a pair's file names.

    It is `pair_id`, unless that is too long, contains a path separator or would make the file hidden. In those cases
    it is a sanitized prefix of `pair_id`, followed by a digest.
    """
    sanitized_id = re.sub(r"^(\.|~\$)|[/\\]", "_", pair_id)
    if sanitized_id == pair_id and len(pair_id.encode()) <= _MAX_STEM_BYTES:
        return pair_id
    return f"{sanitized_id[:50]}-{compute_digest(pair_id)[:12]}"


def compute_dataset_fingerprint(*parts: object) -> str:
    """Return a digest of the `repr` of `parts`, in the form of a `datasets` fingerprint: 16 hexadecimal digits."""
    return compute_digest(*parts)[:16]
