"""The columns of a dataset, and the conversion of rows to Arrow record batches.

A column's type is a `Feature`, the JSON form in which `datasets` stores it. Building the Arrow schema from that form
makes the stored bytes independent of the installed `datasets`, and spares a build the time to import it.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import UdcsitError
from ..labels import CLASS_NAMES, FLARES
from .manifest import PAIRS_CONFIG, PREVIEW_CONFIG, Manifest
from .scene_column import SCENE_COLUMN

type Feature = dict[str, Any]
type ArrayStacker = Callable[[list[np.ndarray]], np.ndarray]

MAP_COLUMNS = ("flare_map", "glare_map", "shimmer_map", "streak_map", "saturated_map")
PIXEL_COLUMNS = ("mask", "lq", "gt")
MAX_FRAME_VALUES = 2**28
"""The maximum number of values in one frame: over 250 megapixels of raw data, or 29 UDC-SIT frames."""
_MAX_MAP_CELLS_PER_SIDE = 112
_MIN_MAP_CELL_SIZE = 4
"""In pixels."""


def validate_map_columns(columns: Collection[str], required_maps: Iterable[str] = MAP_COLUMNS) -> None:
    """Raise UdcsitError unless `columns` includes all of `required_maps`."""
    if missing_maps := [name for name in required_maps if name not in columns]:
        raise UdcsitError(
            f"this dataset has no {' or '.join(missing_maps)}. If an earlier version built it, `udcsit build udcsit` "
            "(or for another directory, `udcsit build DIRECTORY -o DIRECTORY`) adds the maps from its stored pixels"
        )


def compute_map_shape(height: int, width: int) -> tuple[int, int]:
    """Return the shape of a frame's maps. The map cells divide the frame evenly."""
    cell_size = max(_MIN_MAP_CELL_SIZE, max(height, width) / _MAX_MAP_CELLS_PER_SIDE)
    return max(1, round(height / cell_size)), max(1, round(width / cell_size))


@dataclass(frozen=True)
class SplitSchema:
    """The parameters that determine the Arrow schema of a split."""

    shape: tuple[int, int, int]
    dtype: str
    has_gt: bool = True
    has_mask: bool = False
    fixed_size: bool = True
    """False if the splits differ in shape. `datasets` needs one type for all splits, so they use nested lists."""
    compact: bool = False

    @property
    def row_bytes(self) -> int:
        """The uncompressed size of one row's `lq` and `gt`."""
        frame_count = 2 if self.has_gt else 1
        return frame_count * math.prod(self.shape) * np.dtype(self.dtype).itemsize


def unify_schemas(schemas: Mapping[str, SplitSchema]) -> dict[str, SplitSchema]:
    """Return `schemas` with the `fixed_size` that they need as the splits of one dataset."""
    shapes = {schema.shape for schema in schemas.values()}
    return {name: replace(schema, fixed_size=len(shapes) == 1) for name, schema in schemas.items()}


def get_split_schemas(manifest: Manifest) -> dict[str, SplitSchema]:
    """Return the schema of each split in `manifest`."""
    schemas = {
        name: SplitSchema(split.shape, split.dtype, split.has_gt, split.has_mask, compact=split.compact)
        for name, split in manifest.splits.items()
    }
    return unify_schemas(schemas)


def build_compact_feature() -> dict[str, Any]:
    """Return the `datasets` feature of a compact column, which is a struct."""
    from datasets import Features

    return dict(Features.from_dict(_describe_compact_frame()))


def is_compact(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is the type of a compact column."""
    return pa.types.is_struct(data_type) and data_type.get_field_index("blosc2") >= 0


def _describe_value(dtype: str) -> Feature:
    return {"dtype": dtype, "_type": "Value"}


def _describe_list(dtype: str, depth: int = 1) -> Feature:
    item = _describe_list(dtype, depth - 1) if depth > 1 else _describe_value(dtype)
    return {"feature": item, "_type": "List"}


def _describe_compact_frame() -> Feature:
    return {
        "shape": _describe_list("int32"),
        "dtype": _describe_value("string"),
        "blocks": _describe_value("binary"),
        "blosc2": _describe_value("large_binary"),
    }


def describe_features(schema: SplitSchema, config: str = PAIRS_CONFIG) -> dict[str, Feature]:
    """Return the features of one config of a split, in stored column order, as `Features.to_dict` would."""

    def describe_array(shape: tuple[int, ...], dtype: str) -> Feature:
        if schema.fixed_size:
            return {"shape": shape, "dtype": dtype, "_type": f"Array{len(shape)}D"}
        return _describe_list(dtype, depth=len(shape))

    float64 = _describe_value("float64")
    string = _describe_value("string")
    columns = {
        "id": string,
        **{label: {"names": list(names), "_type": "ClassLabel"} for label, names in CLASS_NAMES.items()},
        **dict.fromkeys(FLARES, _describe_value("bool")),
        SCENE_COLUMN: string,
    }
    if config == PREVIEW_CONFIG:
        return {**columns, "lq": {"_type": "Image"}, "gt": {"_type": "Image"}}
    map_feature = describe_array(compute_map_shape(*schema.shape[1:]), "uint8")
    columns |= {
        "shift": _describe_list("float64"),
        "applied_shift": _describe_list("int32"),
        "rotation": float64,
        "residual": float64,
        "confidence": float64,
        "doubt": string,
        "contrast": float64,
        "black_level": _describe_list("float64"),
        "white_level": float64,
        "white_balance": _describe_list("float64"),
        "bayer_pattern": string,
        "bayer_cell": _describe_list("int8"),
        "tone_map": string,
        "gamma": float64,
        "orientation": _describe_value("int8"),
        "colour_matrix": _describe_list("float64"),
        "pixel_hash": string,
        **dict.fromkeys(MAP_COLUMNS, map_feature),
    }
    # The pixel columns are last, so that the metadata columns are on the same file page as the batch header.
    if config == PAIRS_CONFIG:
        if schema.has_mask:
            columns["mask"] = describe_array(schema.shape[1:], "uint8")
        columns["lq"] = _describe_compact_frame() if schema.compact else describe_array(schema.shape, schema.dtype)
        if schema.has_gt:
            columns["gt"] = columns["lq"]
    return columns


@cache
def build_arrow_schema(schema: SplitSchema, config: str = PAIRS_CONFIG) -> pa.Schema:
    """Return the Arrow schema of one config of a split, which serializes like `Features.arrow_schema`."""
    features = describe_features(schema, config)
    fields = [_build_field(name, feature) for name, feature in features.items()]
    return pa.schema(fields, {"huggingface": json.dumps({"info": {"features": features}})})


def _build_field(name: str, feature: Feature) -> pa.Field:
    """Return the field of `feature`. An array's extension type is in the metadata, as it is in an Arrow stream."""
    match feature.get("_type"):
        case "Value":
            return pa.field(name, pa.type_for_alias(feature["dtype"]))
        case "ClassLabel":
            return pa.field(name, pa.int64())
        case "Image":
            return pa.field(name, pa.struct({"bytes": pa.binary(), "path": pa.string()}))
        case "List":
            return pa.field(name, pa.list_(_build_field("item", feature["feature"])))
        case None:
            return pa.field(name, pa.struct([_build_field(*member) for member in feature.items()]))
        case array_type:
            storage_field = _build_field(name, _describe_list(feature["dtype"], depth=len(feature["shape"])))
            # The order of the keys is part of the stored bytes.
            metadata = {
                "ARROW:extension:metadata": json.dumps([feature["shape"], feature["dtype"]]),
                "ARROW:extension:name": f"datasets.features.features.{array_type}ExtensionType",
            }
            return storage_field.with_metadata(metadata)


def build_record_batch(
    rows: Sequence[Mapping[str, Any]], schema: pa.Schema, stack_arrays: ArrayStacker = np.stack
) -> pa.RecordBatch:
    """Convert `rows` to a record batch. `stack_arrays` provides the memory of a column whose values are arrays."""
    columns = []
    for field in schema:
        values = [row[field.name] for row in rows]
        columns.append(_build_column(values, field.type, stack_arrays))
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _build_column(values: list[Any], data_type: pa.DataType, stack_arrays: ArrayStacker) -> pa.Array:
    if pa.types.is_boolean(data_type):
        return pa.array([None if value is None else bool(value) for value in values], data_type)
    if not isinstance(values[0], np.ndarray):
        return pa.array(values, data_type)
    column = pa.array(stack_arrays(values).reshape(-1))
    for length in reversed(values[0].shape):
        offsets = np.arange(0, len(column) + 1, length, dtype=np.int32)
        column = pa.ListArray.from_arrays(offsets, column)
    return column
