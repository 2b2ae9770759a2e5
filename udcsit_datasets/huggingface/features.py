"""A `datasets` feature that decompresses compact frames in every output format, as `Image` decodes images."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import datasets
import numpy as np
import pyarrow as pa

from ..format.schema import build_compact_feature, is_compact
from ..io.compression import CompactFrame, compress_frame
from ..io.shards import get_shard_locations


@dataclass
class CompactFrameFeature:
    """The feature of a column of compact frames.

    The fields are those of the column's struct, so `save_to_disk` writes a plain struct that upstream can load.
    """

    shape: Any = field(repr=False)
    dtype: Any = field(repr=False)
    blocks: Any = field(repr=False)
    blosc2: Any = field(repr=False)
    decode: ClassVar[bool] = True
    pa_type: ClassVar[pa.DataType] = datasets.Features(build_compact_feature()).type

    def __post_init__(self) -> None:
        self.shard_locations: list[str] = []  # Not a dataclass field, so that `save_to_disk` does not store it.

    def __call__(self) -> pa.DataType:
        """Return the column's Arrow type."""
        return self.pa_type

    def encode_example(self, value: Any) -> Any:
        """Compress a frame. A dict is already compressed, and is returned unchanged."""
        return value if isinstance(value, dict) else compress_frame(np.asarray(value))

    def decode_example(self, value: dict[str, Any], token_per_repo_id: Any = None) -> np.ndarray:
        """Decompress a frame."""
        return np.asarray(CompactFrame(value, self.shard_locations))


def create_features(schema: pa.Schema) -> datasets.Features:
    """Return the features of a shard's `schema`, with a `CompactFrameFeature` for each compact column."""
    features = dict(datasets.Features.from_arrow_schema(schema))
    for column in schema:
        if is_compact(column.type):
            feature = CompactFrameFeature(**build_compact_feature())
            feature.shard_locations = get_shard_locations(column)
            features[column.name] = feature
    return datasets.Features(features)
