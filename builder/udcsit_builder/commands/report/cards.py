"""The data of the gallery's cards: one JSON object for each stored or excluded pair."""

from base64 import b64encode
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Any

import cv2
import numpy as np

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.manifest import PREVIEW_CONFIG, Shard
from udcsit_datasets.format.scene_column import SCENE_COLUMN
from udcsit_datasets.format.schema import MAP_COLUMNS
from udcsit_datasets.image.visualization import MAP_COLORS, apply_orientation
from udcsit_datasets.io.markup import escape_spreadsheet_text
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.progress import iterate_with_progress
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.io.shards import map_shard, map_split
from udcsit_datasets.labels import LABELS, get_label_value

from ...alignment.result import WARNING_CONFIDENCE_THRESHOLD
from ...concurrency import map_on_threads
from ...pipeline.pair import DROPPED_REASON, find_multi_split_keys, get_review_images_key
from ...sources.tables.annotations import OFFICIAL_SPLITS
from ...sources.tables.reader import normalize_id
from ...storage.previews import (
    CLOSE_UP_SIZE,
    FRAME_COLUMNS,
    MAX_CLOSE_UPS,
    ImagePair,
    Jpegs,
    ReviewImages,
    decode_jpeg,
    encode_jpeg,
    join_metadata_table,
    render_close_ups,
)
from ...storage.workspace import Workspace
from .corrections import ShiftConstraints

OVERLAY_COLORS = {
    **{column.removesuffix("_map"): color for column, color in MAP_COLORS.items()},
    "flare": (255, 255, 0),
    "saturated": (255, 0, 0),
}
"""The RGB colour of each map."""

_MEASUREMENT_COLUMNS = ("shift", "rotation", "residual", "confidence")
_MAX_RESIDUAL = 1.0
"""A larger residual, in pixels, gets an alignment warning."""
_EMPTY_MAP_THRESHOLD = 8
"""A map is omitted unless one of its cells exceeds this value."""

# To limit the page's size, pairs are ranked from the worst aligned to the best. Those beyond `_MAX_FULL_SIZE_PAIRS` get
# half-size previews and one small close-up, and those beyond `_MAX_CLOSE_UP_PAIRS` get no close-up.
_MAX_FULL_SIZE_PAIRS = 300
_MAX_CLOSE_UP_PAIRS = 3000
_SMALL_CLOSE_UP_SIZE = 128
_HALF_SIZE_JPEG_QUALITY = 70

type Card = dict[str, Any]
type ShardOpener = Callable[[Shard], PairTable]


class PairState(StrEnum):
    """A pair's state in the dataset. The values appear in the page's URL, and must match `State` in elements.js."""

    AUTO_EXCLUDED = "left out"
    """Excluded by the builder, and not by the user's `drop` column."""
    DROPPED = "dropped"
    WARNING = "doubtful"
    """Stored, with an alignment warning."""
    OK = "fine"


@dataclass(frozen=True)
class _StoredPair:
    """A stored pair's metadata and location.

    Attributes:
        split: The name of its split.
        frame_size: The stored (height, width) of its frames.
        values: Its scalar columns and JPEG previews.
        warning: Its alignment warning, if any.
        metadata_table: The metadata table of its split.
        row: Its index in `metadata_table`.
        shard: The shard that has its frames.
        row_in_shard: Its index in `shard`.
    """

    split: str
    frame_size: tuple[int, int]
    values: Mapping[str, Any]
    warning: str | None
    metadata_table: PairTable
    row: int
    shard: Shard
    row_in_shard: int


def build_cards(revision: Revision, progress: bool) -> list[Card]:
    """Build the cards in gallery order: excluded pairs, pairs with an alignment warning, and then the others."""
    stored_pairs = sorted(_iterate_stored_pairs(revision), key=_get_gallery_sort_key)
    ranks = _rank_by_misalignment(stored_pairs)

    @cache
    def open_shard(shard: Shard) -> PairTable:
        return PairTable(map_shard(revision.directory, shard))

    def build_card(index: int) -> Card:
        return _build_stored_card(stored_pairs[index], ranks[index], open_shard)

    stored_cards = map_on_threads(build_card, range(len(stored_pairs)))
    cards = [
        *_iterate_excluded_cards(revision),
        *iterate_with_progress(stored_cards, "Drawing", len(stored_pairs), progress),
    ]

    manifest = revision.manifest
    repeated_ids = find_multi_split_keys(manifest, ((pair.split, pair.values["id"]) for pair in stored_pairs))
    shift_overrides = {(override.split, override.id): override.shift for override in manifest.overrides}
    shift_constraints = ShiftConstraints(revision)
    for card in cards:
        normalized_id = normalize_id(card["id"])
        card["normalizedId"] = normalized_id
        card["csvFilename"] = escape_spreadsheet_text(card["id"])
        card["csvDataset"] = OFFICIAL_SPLITS[card["split"]] if normalized_id in repeated_ids else ""
        card["shiftOverride"] = shift_overrides.get((card["split"], card["id"]))
        card |= shift_constraints.describe_pair(card)
    return cards


def _iterate_stored_pairs(revision: Revision) -> Iterator[_StoredPair]:
    manifest = revision.manifest
    columns = ["id", *LABELS, SCENE_COLUMN, *FRAME_COLUMNS, *_MEASUREMENT_COLUMNS, "applied_shift", "doubt"]
    for name, split in manifest.splits.items():
        annotations = map_split(revision.directory, manifest, name)
        previews = map_split(revision.directory, manifest, name, PREVIEW_CONFIG)
        metadata_table = PairTable(join_metadata_table(annotations, previews))
        rows = metadata_table.table.select(columns).to_pylist()
        for row, (values, (shard, row_in_shard)) in enumerate(zip(rows, split.get_row_locations(), strict=True)):
            warning = _get_alignment_warning(values)
            yield _StoredPair(name, split.shape[1:], values, warning, metadata_table, row, shard, row_in_shard)


def _get_alignment_warning(values: Mapping[str, Any]) -> str | None:
    if values["gt"] is None:
        return None
    if values["residual"] is None:
        return "the frames could not be matched"
    if values["doubt"]:
        return values["doubt"]
    if values["residual"] > _MAX_RESIDUAL:
        return f"{values['residual']:.1f} px of misalignment remains"
    if values["confidence"] < WARNING_CONFIDENCE_THRESHOLD:  # The stored table may lack the `doubt` column.
        return "the confidence is low"
    return None


def _get_gallery_sort_key(pair: _StoredPair) -> tuple[int, float]:
    """Return a key that puts pairs with a warning first, by descending residual, and keeps the order of the others."""
    if not pair.warning:
        return 1, 0
    residual = pair.values["residual"] or np.inf
    return 0, -residual


def _rank_by_misalignment(pairs: Sequence[_StoredPair]) -> list[int]:
    """Return each pair's rank from 0: pairs with a warning first, and by descending residual within both groups."""

    def get_sort_key(index: int) -> tuple[bool, float]:
        residual = pairs[index].values["residual"] or 0
        return not pairs[index].warning, -residual

    order = sorted(range(len(pairs)), key=get_sort_key)
    return np.argsort(order).tolist()


def _build_stored_card(pair: _StoredPair, rank: int, open_shard: ShardOpener) -> Card:
    images = _render_stored_images(pair, rank, open_shard)
    maps = zip(MAP_COLUMNS, pair.metadata_table.get_maps(pair.row), strict=True)
    return {
        **{column: pair.values[column] for column in ("id", SCENE_COLUMN, *_MEASUREMENT_COLUMNS)},
        **_serialize_images(images),
        "split": pair.split,
        "labels": _format_labels(pair.values),
        "state": PairState.WARNING if pair.warning else PairState.OK,
        "reason": pair.warning,
        "maps": {
            column.removesuffix("_map"): _encode_map(map_cells, images.orientation)
            for column, map_cells in maps
            if map_cells is not None and map_cells.max() > _EMPTY_MAP_THRESHOLD
        },
    }


def _render_stored_images(pair: _StoredPair, rank: int, open_shard: ShardOpener) -> ReviewImages:
    """Render the previews and close-ups, at the level of detail that `rank` allows."""
    encoding = pair.metadata_table.encodings[pair.row]
    jpegs: Jpegs = {column: pair.values[column] for column in FRAME_COLUMNS}
    is_full_size = rank < _MAX_FULL_SIZE_PAIRS

    def read_window(column: str, top: int, left: int, height: int, width: int) -> np.ndarray:
        return open_shard(pair.shard).read_window(column, pair.row_in_shard, top, left, height, width)

    close_ups = []
    if rank < _MAX_CLOSE_UP_PAIRS:
        close_up_size = CLOSE_UP_SIZE if is_full_size else _SMALL_CLOSE_UP_SIZE
        max_count = MAX_CLOSE_UPS if is_full_size else 1
        with suppress(UdcsitError):  # A report downloads no frames, so the shard may be unavailable.
            close_ups = render_close_ups(read_window, jpegs, pair.frame_size, encoding, close_up_size, max_count)
    if not is_full_size:
        jpegs = {column: _downscale_jpeg(jpeg) if jpeg else None for column, jpeg in jpegs.items()}
    return ReviewImages(
        whole=ImagePair.from_jpegs(jpegs, pair.frame_size, encoding.orientation),
        close_ups=close_ups,
        orientation=encoding.orientation,
        applied_shift=pair.values["applied_shift"],
    )


def _iterate_excluded_cards(revision: Revision) -> Iterator[Card]:
    """Yield the card of each excluded pair. Its images exist only in the directory where the dataset was built."""
    records = {(record.split, record.id): record for record in revision.manifest.pairs}
    workspace = Workspace(revision.directory)
    for pair in revision.manifest.left_out:
        record = records.get((pair.split, pair.id))
        annotation_values = record.cells if record else {}
        source_hash = record.source_hash if record else ""
        card = {
            **pair.model_dump(),
            SCENE_COLUMN: annotation_values.get(SCENE_COLUMN),
            "labels": _format_labels(annotation_values),
            "state": PairState.DROPPED if pair.reason == DROPPED_REASON else PairState.AUTO_EXCLUDED,
            "maps": {},
        }
        images = workspace.read_review_images(get_review_images_key(source_hash, pair.split, pair.id))
        if images:
            card |= _serialize_images(images)
        yield card


def _serialize_images(images: ReviewImages) -> Card:
    """Return a card's image fields. `axes` has the stored (dy, dx) of one pixel down, and right, on the screen."""
    coordinates = apply_orientation(np.indices((2, 2)), images.orientation)
    top_left = coordinates[:, 0, 0]
    down = coordinates[:, 1, 0] - top_left
    right = coordinates[:, 0, 1] - top_left
    return {
        "fullFrame": images.whole.model_dump(),
        "closeUps": [close_up.model_dump() for close_up in images.close_ups],
        "appliedShift": images.applied_shift,
        "axes": [down.tolist(), right.tolist()],
    }


def _format_labels(label_indices: Mapping[str, Any]) -> dict[str, str]:
    """Convert label indices to the values that an annotation file has."""
    special_values = {None: "unknown", True: "yes", False: "no"}
    names = {label: get_label_value(label, label_indices.get(label)) for label in LABELS}
    return {label: special_values.get(name, name) for label, name in names.items()}


def _downscale_jpeg(jpeg: bytes) -> bytes:
    """Re-encode a JPEG at half its height and width."""
    return encode_jpeg(decode_jpeg(jpeg, cv2.IMREAD_REDUCED_COLOR_2), _HALF_SIZE_JPEG_QUALITY)


def _encode_map(map_cells: np.ndarray, orientation: int) -> str:
    """Encode a map as an upright Base64 PNG, quantized to 16 levels to limit the page's size."""
    quantized = (apply_orientation(map_cells, orientation) >> 4) * np.uint8(17)
    _, png = cv2.imencode(".png", quantized)
    return b64encode(png.tobytes()).decode()
