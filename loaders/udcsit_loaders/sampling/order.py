"""The global order of random patches. Each patch is a pure function of the seed, the epoch and its position."""

import math
import struct
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Literal

import numpy as np
import xxhash

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_integer, validate_integers
from udcsit_datasets.format.schema import MAP_COLUMNS, validate_map_columns
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.resources import prefetch_array

from .coverage import TARGET_COVERAGE, find_covered_locations
from .patch import UNIFORM, Patch
from .selection import Balance, NoCandidatesError, Where, compute_row_weights, parse_balance_columns, select_rows

type Size = int | tuple[int, int]
type Focus = Literal["flare", "glare", "shimmer", "streak", "uniform"] | Mapping[str, float] | None

_KEY_STRUCT = struct.Struct("<4Q")
_DIGEST_STRUCT = struct.Struct("<4I")
_UINT32_SCALE = 2.0**-32
# These parts of a key make the random values of a patch group independent of those of a patch.
_GROUP_DOMAIN = 0
_PATCH_DOMAIN = 1


@dataclass(frozen=True)
class SamplingConfig:
    """The validated options of `patch_loader` that determine the random patches, apart from their size."""

    where: Where = None
    balance: Balance = None
    focus: Focus = None
    uniform_share: float = 0.0
    patches_per_frame: int = 1
    seed: int = 0

    def __post_init__(self) -> None:
        validate_integers(1, patches_per_frame=self.patches_per_frame)
        validate_integer("seed", self.seed, 0)
        parse_balance_columns(self.balance)
        if not 0 <= self.uniform_share <= 1:
            raise UdcsitError(f"uniform_share={self.uniform_share} is not valid; it must be from 0 to 1")
        if isinstance(self.focus, Mapping) and self.uniform_share:
            raise UdcsitError(
                f"uniform_share={self.uniform_share} is not valid when `focus` is a dict of weights; "
                f'add a weight for "{UNIFORM}" to `focus` instead'
            )
        _validate_focus(self.focus)

    @property
    def focus_weights(self) -> dict[str, float]:
        """The positive weight of each focus, in an order that is independent of the order in `focus`."""
        weights: Mapping[str, float]
        if isinstance(self.focus, Mapping):
            weights = self.focus
        elif self.focus in (None, UNIFORM):
            weights = {UNIFORM: 1}
        else:
            weights = {UNIFORM: self.uniform_share, str(self.focus): 1 - self.uniform_share}
        return {name: weights[name] for name in (UNIFORM, *TARGET_COVERAGE) if weights.get(name)}

    def replace_focus(self, focus: Focus) -> "SamplingConfig":
        """Return a copy with another `focus`. A dict of weights also resets `uniform_share`."""
        uniform_share = 0.0 if isinstance(focus, Mapping) else self.uniform_share
        return replace(self, focus=focus, uniform_share=uniform_share)


class PatchOrder:
    """The sequence of random patches of every epoch, with random access by position.

    Attributes:
        rows: The indices of the rows that `where` selects.
        size: The patch size as (height, width).
        rows_by_focus: For each requested flare type that any of `rows` contains, the rows that contain it.
    """

    def __init__(self, pairs: PairTable, size: Size, config: SamplingConfig, allow_missing_focus: bool = False) -> None:
        """Find the candidate locations of each focus.

        With `allow_missing_focus`, a flare type that no pair contains is ignored, provided that another is present.
        """
        self._pairs = pairs
        self._config = config
        self.rows = select_rows(pairs, config.where)
        self.size = validate_patch_size(size, (pairs.shapes[row] for row in self.rows))
        self._locations_by_focus = {
            focus: self._find_locations_by_row(focus) for focus in config.focus_weights if focus != UNIFORM
        }
        self.rows_by_focus = {
            focus: np.array(list(locations_by_row), int)
            for focus, locations_by_row in self._locations_by_focus.items()
            if locations_by_row
        }
        missing_types = [focus for focus in self._locations_by_focus if focus not in self.rows_by_focus]
        if missing_types and not (allow_missing_focus and self.rows_by_focus):
            raise NoCandidatesError(
                f"focus={missing_types[0]!r}: no selected pair has any flare of that type; "
                "choose another focus, or select more pairs with `where`"
            )
        focus_weights = {focus: weight for focus, weight in config.focus_weights.items() if focus not in missing_types}
        cumulative_fractions = np.cumsum(list(focus_weights.values())) / sum(focus_weights.values())
        self._focus_thresholds = cumulative_fractions.tolist()[:-1]
        self._row_samplers: list[tuple[str, _RowSampler]] = []
        for focus in focus_weights:
            rows = self.rows_by_focus.get(focus, self.rows)
            row_weights = compute_row_weights(pairs, rows, config.balance)
            self._row_samplers.append((focus, _RowSampler(rows, row_weights)))

    def sample_patch(self, epoch: int, position: int) -> Patch:
        """Return the patch at `position` in `epoch`.

        Each group of `patches_per_frame` consecutive patches has the same pair and `top`, so that its pixel rows are
        read from the disk only once.
        """
        config = self._config
        group = position // config.patches_per_frame
        focus_random, row_random, y_random, y_jitter = _hash_to_uniforms(config.seed, epoch, _GROUP_DOMAIN, group)
        x_random, x_jitter, seed_random, _ = _hash_to_uniforms(config.seed, epoch, _PATCH_DOMAIN, position)
        focus, row_sampler = self._row_samplers[bisect_right(self._focus_thresholds, focus_random)]
        row = row_sampler.sample_row(config.seed, epoch, group, row_random)
        _, frame_height, frame_width = self._pairs.shapes[row]
        height, width = self.size
        max_top = frame_height - height
        max_left = frame_width - width
        if focus == UNIFORM:
            top = int(y_random * (max_top + 1))
            left = int(x_random * (max_left + 1))
        else:
            locations = self._locations_by_focus[focus][row]
            map_height, map_width = self._pairs.get_maps(row)[-1].shape
            map_row = locations[int(y_random * len(locations)), 0]
            is_in_map_row = locations[:, 0] == map_row
            candidates = locations[is_in_map_row]
            y, x = candidates[int(x_random * len(candidates))].tolist()
            top = round((y + y_jitter - 0.5) * frame_height / map_height)
            left = round((x + x_jitter - 0.5) * frame_width / map_width)
            top = min(max(top, 0), max_top)
            left = min(max(left, 0), max_left)
        return Patch(row, top, left, height, width, _to_seed(seed_random), focus)

    def _find_locations_by_row(self, focus: str) -> dict[int, np.ndarray]:
        """Return the locations with sufficient coverage by the map of `focus`, for each selected row that has any."""
        map_name = f"{focus}_map"
        validate_map_columns(self._pairs.column_names, [map_name])
        map_index = MAP_COLUMNS.index(map_name)
        map_by_row = {row: self._pairs.get_maps(row)[map_index] for row in self.rows.tolist()}
        for map_cells in map_by_row.values():
            if map_cells is not None:
                prefetch_array(map_cells)
        locations_by_row = {}
        for row, map_cells in map_by_row.items():
            locations = find_covered_locations(map_cells, focus, self._pairs.shapes[row][1:], self.size)
            if len(locations) > 0:
                locations_by_row[row] = locations
        return locations_by_row


class _RowSampler:
    """A sampler of rows: with replacement if there are weights, and otherwise by successive random permutations."""

    def __init__(self, rows: np.ndarray, weights: np.ndarray | None) -> None:
        self._rows: list[int] = rows.tolist()
        self._cumulative_weights = None if weights is None else np.cumsum(weights).tolist()

    def sample_row(self, seed: int, epoch: int, group: int, random_value: float) -> int:
        """Return the row of the patch group with index `group`. `random_value` is uniform in [0, 1)."""
        if self._cumulative_weights is not None:
            return self._rows[bisect_right(self._cumulative_weights, random_value * self._cumulative_weights[-1])]
        cycle, index = divmod(group, len(self._rows))
        return self._rows[_generate_permutation(len(self._rows), seed, epoch, cycle)[index]]


def compute_grid_patch_seed(seed: int, epoch: int, position: int) -> int:
    """Return the augmentation seed of the grid patch at `position` in `epoch`."""
    return _to_seed(_hash_to_uniforms(seed, epoch, _PATCH_DOMAIN, position)[0])


def validate_patch_size(size: Size, frame_shapes: Iterable[tuple[int, ...]]) -> tuple[int, int]:
    """Return `size` as (height, width). Raise UdcsitError unless it fits each of the (C, H, W) `frame_shapes`."""
    height, width = (validate_integer("size", length, 0) for length in np.broadcast_to(size, 2).tolist())
    distinct_shapes = set(frame_shapes)
    max_height = min(shape[1] for shape in distinct_shapes)
    max_width = min(shape[2] for shape in distinct_shapes)
    if not (0 < height <= max_height and 0 < width <= max_width):
        raise UdcsitError(
            f"size={size} does not fit frames of {max_height}×{max_width}; "
            f"choose from 1 to {min(max_height, max_width)}, or None for full frames"
        )
    return height, width


def _validate_focus(focus: Focus) -> None:
    if focus is None:
        return
    weights = {focus: 1} if isinstance(focus, str) else focus
    if not isinstance(weights, Mapping):
        raise UdcsitError(
            f'focus={focus!r} is not valid; pass a flare type, or weights such as {{"streak": 3, "glare": 1}}'
        )
    for name in weights:
        validate_choice("focus", name, (*TARGET_COVERAGE, UNIFORM))
    is_in_range = all(isinstance(weight, Real) and 0 <= weight < math.inf for weight in weights.values())
    if not is_in_range or not any(weights.values()):
        raise UdcsitError(f"focus={focus!r} is not valid; its weights must be finite numbers of 0 or more, not all 0")


def _hash_to_uniforms(*key: int) -> tuple[float, float, float, float]:
    """Return four uniformly distributed values in [0, 1) that depend only on the four integers of `key`."""
    a, b, c, d = _DIGEST_STRUCT.unpack(xxhash.xxh3_128_digest(_KEY_STRUCT.pack(*key)))
    return a * _UINT32_SCALE, b * _UINT32_SCALE, c * _UINT32_SCALE, d * _UINT32_SCALE


def _to_seed(random_value: float) -> int:
    return int(random_value * 2**32)


@lru_cache(maxsize=8)
def _generate_permutation(length: int, *key: int) -> list[int]:
    return np.random.default_rng(key).permutation(length).tolist()
