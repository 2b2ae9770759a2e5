"""`udcsit figure`: the input, each model's prediction and the GT side by side, as in a paper."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import cv2
import numpy as np

from udcsit_datasets.errors import UdcsitError, format_truncated_list, validate_choice
from udcsit_datasets.format.schema import validate_map_columns
from udcsit_datasets.image.filters import SATURATION_THRESHOLD, compute_local_mean, resize_plane
from udcsit_datasets.image.visualization import apply_orientation, render
from udcsit_datasets.io.revisions import Revision, StorageOptions, open_revision
from udcsit_datasets.scoring import Protocol, Reference, get_scoring_rules, score_pair
from udcsit_datasets.scoring.pair import ScoringRules, validate_prediction

from ..analysis.shading import estimate_shading
from ..concurrency import map_on_threads
from ..sources.predictions import Scale, find_predictions, name_models, read_prediction
from ..sources.tables.reader import normalize_id
from ..storage.annotations import read_annotation_tables
from ..storage.pixel_reader import read_pair_reference
from .build import StrPath, expand_input_path, expand_paths

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Zoom = Literal["flare", "glare", "shimmer", "streak", "none"] | tuple[int, int, int]

_MAX_PAIR_COUNT = 12
_PANEL_WIDTH_INCHES = 2.2
_TEXT_HEIGHT_INCHES = 0.28
_DPI = 300
_INSET_FRACTION = 0.5
"""The inset's side, as a fraction of the panel's shorter side."""
_ZOOM_BOX_FRACTION = 0.2
"""The side of an automatically located zoom box, as a fraction of the frame's shorter side."""
_SEARCH_GRID_SIDE = 40
"""The shorter side of the grid on which the zoom box is located."""
_OUTLINE_COLOR = "#ff3b30"


class _Box(NamedTuple):
    """A square, in the pixels of the upright frame."""

    left: int
    top: int
    side: int


class _PairLocation(NamedTuple):
    split: str
    row: int
    id: str


class _TitledFrame(NamedTuple):
    """A frame in 0..1. `source_name` identifies it in error messages, and is None for the GT, which is not scored."""

    title: str
    pixels: np.ndarray
    source_name: str | None


@dataclass(frozen=True)
class _Panel:
    title: str
    caption: str
    image: np.ndarray
    inset: np.ndarray | None


@dataclass(frozen=True)
class _PanelRow:
    """The panels of one pair. `size` is the (height, width) of its upright frame."""

    panels: list[_Panel]
    zoom_box: _Box | None
    size: tuple[int, ...]


def figure(
    dataset: StrPath,
    ids: str | int | Sequence[str | int],
    predictions: StrPath | Sequence[StrPath] | Mapping[str, StrPath] = (),
    *,
    split: str | None = None,
    zoom: Zoom = "flare",
    protocol: Protocol = "default",
    scale: Scale = "unit",
    storage_options: StorageOptions = None,
) -> Figure:
    """Draw the input, each model's prediction and the GT, upright, with a zoomed inset and the scores under each.

    Args:
        dataset: A built directory, or a published revision as `target@tag`.
        ids: A pair's id, or up to 12 ids. Each pair is one row of the figure.
        predictions: Directories of predictions, as `evaluate` saves them. Each is a column with the directory's name.
            In a dict, each key is the title of its column.
        split: The split that contains the pairs. It is required if an id is in several splits.
        zoom: The area that the inset shows. "flare" selects the strongest flare, and a flare type selects the area
            with the most of that type. (x, y, side) is the top left corner and the size, in the pixels of the upright
            frame. "none" omits the inset.
        protocol: The scoring protocol.
        scale: "unit" for predictions in 0..1, or "codes" for predictions in the dataset's raw values.
        storage_options: The arguments of the fsspec file system, if `dataset` is a URL.

    Returns:
        A Matplotlib figure. Call its `savefig` to write it.

    Raises:
        UdcsitError: If a pair or its prediction is missing, or `zoom` is outside the frame.

    Example:
        >>> figure("udcsit", "41").savefig("figure.pdf")
    """
    revision = open_revision(dataset, storage_options=storage_options)
    requested_ids = [str(ids)] if isinstance(ids, str | int) else [str(pair_id) for pair_id in ids]
    if isinstance(predictions, Mapping):
        directories = {title: expand_input_path(path) for title, path in predictions.items()}
    else:
        directories = name_models(expand_paths(predictions))
    if not 1 <= len(requested_ids) <= _MAX_PAIR_COUNT:
        raise UdcsitError(f"a figure takes from 1 to {_MAX_PAIR_COUNT} ids; got {len(requested_ids)}")
    rules = get_scoring_rules(protocol)
    input_title = "Input (simulated)" if revision.manifest.simulated else "Input"
    rows = []
    for reference in _open_references(revision, requested_ids, split):
        lq = reference.read_normalized("lq")
        upright_lq = apply_orientation(lq, _get_orientation(reference))
        zoom_box = _choose_zoom_box(reference, upright_lq, zoom)
        frames = [_TitledFrame(input_title, lq, "the input"), *_read_predictions(reference, lq, directories, scale)]
        if reference.pairs.has_column("gt"):
            frames.append(_TitledFrame("GT", reference.gt, None))
        rows.append(_render_row(reference, frames, rules, zoom_box, upright_lq.shape[1:]))
    return _draw_rows(rows)


def _open_references(revision: Revision, ids: Sequence[str], split: str | None) -> list[Reference]:
    """Open the pairs with these `ids`. Only the shards that contain them are fetched."""
    if split:
        validate_choice("split", split, revision.manifest.splits)
    locations = []
    for split_name, table in read_annotation_tables(revision).items():
        if split in (None, split_name):
            split_ids = table["id"].to_pylist()
            locations += [_PairLocation(split_name, row, pair_id) for row, pair_id in enumerate(split_ids)]
    references = []
    for pair_id in ids:
        location = _find_pair(locations, pair_id)
        references.append(read_pair_reference(revision, location.split, location.row))
    return references


def _find_pair(locations: list[_PairLocation], pair_id: str) -> _PairLocation:
    """Return the only location whose id equals `pair_id`, exactly or else after normalization."""
    candidates = [location for location in locations if location.id == pair_id]
    if not candidates:
        candidates = [location for location in locations if normalize_id(location.id) == normalize_id(pair_id)]
    if not candidates:
        raise UdcsitError(f"no pair has the id {pair_id}; the ids are {_format_locations(locations)}")
    if len(candidates) > 1:
        raise UdcsitError(f"--id {pair_id} is ambiguous: it matches {_format_locations(candidates)}; pass --split")
    return candidates[0]


def _format_locations(locations: list[_PairLocation]) -> str:
    return format_truncated_list(f"{location.split}/{location.id}" for location in locations)


def _get_orientation(reference: Reference) -> int:
    return reference.pairs.encodings[reference.row].orientation


def _choose_zoom_box(reference: Reference, upright_lq: np.ndarray, zoom: Zoom) -> _Box | None:
    """Validate `zoom`, and return the area that the inset shows, or None if there is no inset."""
    _, height, width = upright_lq.shape
    if not isinstance(zoom, str):
        left, top, side = zoom
        if not (side > 0 and 0 <= left <= width - side and 0 <= top <= height - side):
            raise UdcsitError(f"--zoom {left},{top},{side} is outside the frame, of width {width} and height {height}")
        return _Box(left, top, side)
    validate_choice("zoom", zoom, ("flare", "glare", "shimmer", "streak", "none"))
    if zoom == "none":
        return None

    short_side = min(height, width)
    grid_size = tuple(max(1, round(_SEARCH_GRID_SIDE * length / short_side)) for length in (height, width))
    strength = _measure_flare_strength(reference, upright_lq, zoom, grid_size)
    smoothed = compute_local_mean(compute_local_mean(strength, 7), 3)
    peak_index = np.array(np.unravel_index(smoothed.argmax(), grid_size))
    center = (peak_index + 0.5) / grid_size * (height, width)
    side = max(1, round(_ZOOM_BOX_FRACTION * short_side))
    corner = (center - side / 2).clip(0, (height - side, width - side))
    top, left = corner.astype(int).tolist()
    return _Box(left, top, side)


def _measure_flare_strength(
    reference: Reference, upright_lq: np.ndarray, flare_type: str, grid_size: tuple[int, ...]
) -> np.ndarray:
    """Return the upright strength of `flare_type` on a grid. Without a GT, return the input's brightness."""
    pairs = reference.pairs
    orientation = _get_orientation(reference)
    if pairs.has_column("gt") and flare_type != "flare":
        map_name = f"{flare_type}_map"
        validate_map_columns(pairs.column_names, [map_name])
        flare_map = apply_orientation(pairs.get_column(map_name)[reference.row], orientation)
        if not flare_map.any():
            raise UdcsitError(f"pair {reference.id} has no {flare_type} to zoom in on; choose another --zoom")
        return resize_plane(flare_map.astype(np.float32), grid_size)
    lq_brightness = resize_plane(upright_lq.mean(axis=0), grid_size)
    if not pairs.has_column("gt"):
        return lq_brightness
    upright_gt = apply_orientation(reference.gt, orientation)
    gt_brightness = resize_plane(upright_gt.mean(axis=0), grid_size)
    is_saturated = np.maximum(upright_gt.max(axis=0), upright_lq.max(axis=0)) >= SATURATION_THRESHOLD
    saturated_fraction = resize_plane(is_saturated.astype(np.float32), grid_size)
    shading = estimate_shading(gt_brightness, lq_brightness, saturated_fraction > 0)
    return (lq_brightness - shading.gain * gt_brightness).clip(0)


def _read_predictions(
    reference: Reference, lq: np.ndarray, directories: Mapping[str, Path], scale: Scale
) -> list[_TitledFrame]:
    """Read the pair's prediction from each directory, and validate it against the GT, or else against `lq`."""
    pairs = reference.pairs
    expected = reference.gt if pairs.has_column("gt") else lq
    frames = []
    for model, (file,) in find_predictions(directories, [reference.id], pairs.shapes[0], scale).items():
        prediction = read_prediction(file, reference, scale)
        validate_prediction(prediction, expected, file.name)
        frames.append(_TitledFrame(model, prediction, file.name))
    return frames


def _render_row(
    reference: Reference, frames: list[_TitledFrame], rules: ScoringRules, zoom_box: _Box | None, size: tuple[int, ...]
) -> _PanelRow:
    """Score and render one pair's `frames` on threads."""

    def render_panel(frame: _TitledFrame) -> _Panel:
        caption = _create_caption(reference, frame, rules)
        image = render(frame.pixels, reference.pairs.encodings[reference.row])
        inset = None
        if zoom_box:
            # Demosaicing doubles the resolution of Bayer planes.
            left, top, side = (length * len(image) // size[0] for length in zoom_box)
            inset = image[top : top + side, left : left + side].copy()
        factor = min(1, _PANEL_WIDTH_INCHES * _DPI / image.shape[1])
        image = cv2.resize(image, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
        return _Panel(frame.title, caption, image, inset)

    return _PanelRow(list(map_on_threads(render_panel, frames)), zoom_box, size)


def _create_caption(reference: Reference, frame: _TitledFrame, rules: ScoringRules) -> str:
    """Return the frame's scores, the metrics' names for the GT itself, or "" if the pair has no GT."""
    if not reference.pairs.has_column("gt"):
        return ""
    if frame.source_name is None:
        return "PSNR / SSIM"
    scores = score_pair(reference, frame.pixels, rules, frame.source_name)
    return f"{scores['psnr']:.2f} dB / {scores['ssim']:.4f}"


def _draw_rows(rows: list[_PanelRow]) -> Figure:
    """Lay out `rows` from top to bottom. A panel has a title unless the first row has one in its column."""
    from matplotlib.figure import Figure

    image_heights = [_PANEL_WIDTH_INCHES * row.size[0] / row.size[1] for row in rows]
    row_heights = [image_height + _TEXT_HEIGHT_INCHES for image_height in image_heights]
    figure_height = sum(row_heights) + _TEXT_HEIGHT_INCHES
    column_count = max(len(row.panels) for row in rows)
    result = Figure((column_count * _PANEL_WIDTH_INCHES, figure_height), _DPI)
    for row_index, row in enumerate(rows):
        bottom = (sum(row_heights[row_index + 1 :]) + _TEXT_HEIGHT_INCHES) / figure_height
        height = image_heights[row_index] / figure_height
        for column_index, panel in enumerate(row.panels):
            axes = result.add_axes(((column_index + 0.01) / column_count, bottom, 0.98 / column_count, height))
            has_title = row_index == 0 or column_index >= len(rows[0].panels)
            _draw_panel(axes, panel, row, has_title)
    return result


def _draw_panel(axes: Axes, panel: _Panel, row: _PanelRow, has_title: bool) -> None:
    height, width = row.size
    axes.imshow(panel.image, extent=(0, width, height, 0))
    if row.zoom_box and panel.inset is not None:
        _draw_inset(axes, panel.inset, row.zoom_box, row.size)
    axes.set(xlim=(0, width), ylim=(height, 0), xticks=[], yticks=[], frame_on=False)
    axes.set_xlabel(panel.caption, fontsize=9, labelpad=3)
    if has_title:
        axes.set_title(panel.title, fontsize=min(10, 260 / len(panel.title)), pad=4, parse_math=False)


def _draw_inset(axes: Axes, inset: np.ndarray, zoom_box: _Box, size: tuple[int, ...]) -> None:
    """Draw `inset` in the corner that is farthest from `zoom_box`, and outline both."""
    from matplotlib.patches import Rectangle

    height, width = size
    left, top, side = zoom_box
    inset_side = _INSET_FRACTION * min(size)
    x = 0 if left + side / 2 > width / 2 else width - inset_side
    y = 0 if top + side / 2 > height / 2 else height - inset_side
    axes.imshow(inset, extent=(x, x + inset_side, y + inset_side, y), interpolation="none")
    for corner, length in (((left, top), side), ((x, y), inset_side)):
        outline = Rectangle(corner, length, length, fill=False, edgecolor=_OUTLINE_COLOR, linewidth=1, clip_on=False)
        axes.add_patch(outline)
