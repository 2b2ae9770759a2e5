"""Records of the pair that each saved prediction is for. `evaluate(save_to=...)` writes them beside the files."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from ..errors import UdcsitError
from ..format.ids import compute_digest
from ..io.files import write_file
from ..io.integrity import compute_pixel_hash
from ..io.pair_table import PairTable
from .pair import Reference

_RECORD_DIRECTORY = ".udcsit-predictions"
_INPUT_PREFIX = "input="
_CONTENT_PREFIX = "content="


class PredictionFlags(NamedTuple):
    """How a prediction was made and saved. A record lists the names of the flags that are true."""

    has_raw_values: bool = False
    is_self_ensemble: bool = False


def write_record(path: Path, reference: Reference, flags: PredictionFlags) -> None:
    """Record that the file at `path` is the prediction for `reference`, and its `flags`."""
    content_hash = _hash_file(path)
    entries = [
        *_generate_fingerprints(path, reference.pairs, reference.row, content_hash),
        _INPUT_PREFIX + _hash_input(reference),
        _CONTENT_PREFIX + content_hash,
        *(name for name, is_set in flags._asdict().items() if is_set),
    ]
    write_file(_get_record_path(path), "\n".join(entries))


def read_flags(path: Path) -> PredictionFlags:
    """Return the recorded flags of a file. All are false if it has no record, or another program has replaced it."""
    entries = _read_record(path)
    flags = PredictionFlags(*(name in entries for name in PredictionFlags._fields))
    if any(flags) and _CONTENT_PREFIX + _hash_file(path) not in entries:
        return PredictionFlags()
    return flags


def is_unmodified_prediction(path: Path, pairs: PairTable, row: int) -> bool:
    """Return whether the file was saved for this pair and is unmodified, so that it may be overwritten."""
    entries = _read_record(path)
    return bool(entries) and any(fingerprint in entries for fingerprint in _generate_fingerprints(path, pairs, row))


def verify_input(path: Path, reference: Reference) -> None:
    """Raise UdcsitError if the file's record shows that it was predicted from another input than `reference`'s."""
    entries = _read_record(path)
    if not entries or _INPUT_PREFIX + _hash_input(reference) in entries:
        return
    if _CONTENT_PREFIX + _hash_file(path) in entries:  # Otherwise another program has replaced the file.
        raise UdcsitError(
            f"{path}: it was predicted from another input than that of pair {reference.id} in this dataset; "
            "pass the dataset, revision and split that it was saved for"
        )


def _get_record_path(path: Path) -> Path:
    return path.parent / _RECORD_DIRECTORY / f"{path.stem}.txt"


def _read_record(path: Path) -> list[str]:
    record_path = _get_record_path(path)
    return record_path.read_text().split() if record_path.exists() else []


def _generate_fingerprints(path: Path, pairs: PairTable, row: int, content_hash: str | None = None) -> Iterator[str]:
    """Yield two digests of the pair and the file. The first reads no content, and the second survives a copy."""
    pair_key = pairs.table["pixel_hash"][row].as_py() if pairs.has_column("pixel_hash") else pairs.ids[row]
    stat = path.stat()
    yield compute_digest(pair_key, stat.st_size, stat.st_mtime_ns)
    yield compute_digest(pair_key, content_hash or _hash_file(path))


def _hash_file(path: Path) -> str:
    if path.stat().st_size == 0:  # An empty file cannot be memory-mapped.
        return ""
    return xxhash.xxh3_128_hexdigest(np.memmap(path, mode="r").data)


def _hash_input(reference: Reference) -> str:
    """Hash the input alone, since a GT may be added after the prediction was saved."""
    lq = reference.stored_frames["lq"] if reference.stored_frames else reference.pairs.get_column("lq")[reference.row]
    return compute_pixel_hash({"lq": np.asarray(lq)})
