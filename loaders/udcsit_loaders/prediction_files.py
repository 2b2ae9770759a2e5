"""Saving of predictions in the format that `udcsit evaluate` reads."""

import math
from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np

from udcsit_datasets.errors import UdcsitError, format_truncated_list, validate_choice
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.ids import get_file_stem, normalize_filename
from udcsit_datasets.io.files import open_atomic_writer, validate_free_space
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.revisions import validate_unpublished_path
from udcsit_datasets.scoring import Reference
from udcsit_datasets.scoring.records import PredictionFlags, is_unmodified_prediction, write_record

type SaveFormat = Literal["normalized", "official"]


def prepare_output_directory(directory: Path, pairs: PairTable) -> None:
    """Create a directory for `evaluate(save_to=...)`. Call it before training, to detect a conflict early.

    Args:
        directory: The directory for the predictions.
        pairs: The `pairs` of a `PatchDataset` of the split that will be evaluated.

    Raises:
        UdcsitError: If saving the predictions would overwrite another file, or the disk has too little space.

    Example:
        >>> from pathlib import Path
        >>> prepare_output_directory(Path("early"), PatchDataset("udcsit", split="validation").pairs)
    """
    validate_unpublished_path(directory)
    file_names = [_get_file_name(pair_id) for pair_id in pairs.ids]
    name_counts = Counter(map(normalize_filename, file_names))
    if duplicate_names := [name for name, count in name_counts.items() if count > 1]:
        raise UdcsitError(
            f"{directory}: several pairs would be saved as {format_truncated_list(duplicate_names)}; "
            "save one split at a time"
        )
    existing_names = {row: name for row, name in enumerate(file_names) if (directory / name).exists()}
    conflicting_names = [
        name for row, name in existing_names.items() if not is_unmodified_prediction(directory / name, pairs, row)
    ]
    if conflicting_names:
        raise UdcsitError(
            f"{directory} contains {format_truncated_list(conflicting_names)}, "
            "which `evaluate` did not write for these pairs, or "
            "which have changed since; choose another output directory"
        )
    directory.mkdir(parents=True, exist_ok=True)
    bytes_per_file = np.dtype(np.float32).itemsize * math.prod(pairs.shapes[0])
    validate_free_space(directory, bytes_per_file * (len(file_names) - len(existing_names)))


def validate_save_format(save_format: SaveFormat, pairs: PairTable) -> None:
    """Raise UdcsitError unless predictions for `pairs` can be saved in `save_format`."""
    validate_choice("save_format", save_format, ("normalized", "official"))
    if save_format == "official" and any(encoding.tone_map != "none" for encoding in pairs.encodings):
        raise UdcsitError(
            "save_format='official' is not valid for tone-mapped HDR pairs, because a prediction of 1 has no finite "
            "raw value; omit save_format"
        )


def save_prediction(
    directory: Path, reference: Reference, prediction: np.ndarray, flags: PredictionFlags, clips_raw_values: bool
) -> None:
    """Write `prediction` as `<id>.npy`, with a record of `flags` and of the pair that it was predicted from."""
    if flags.has_raw_values:
        prediction = _convert_to_raw_values(prediction, reference.pairs.encodings[reference.row], clips_raw_values)
    path = directory / _get_file_name(reference.id)
    with open_atomic_writer(path) as file:
        np.save(file, prediction)
    write_record(path, reference, flags)


def _convert_to_raw_values(prediction: np.ndarray, encoding: Encoding, clip: bool) -> np.ndarray:
    """Convert a (C, H, W) frame in 0..1 to (H, W, C) float32 raw values. Rounding them would change the scores."""
    raw_values = np.empty((*prediction.shape[1:], len(prediction)), np.float32)
    for channel, (plane, black_level) in enumerate(zip(prediction, encoding.black_level, strict=True)):
        values = plane.clip(0, 1) if clip else plane
        raw_values[..., channel] = values * (encoding.white_level - black_level) + black_level
    return raw_values


def _get_file_name(pair_id: str) -> str:
    return f"{get_file_stem(pair_id)}.npy"
