"""The file format of a compact build's spooled frames.

They are compressed when they are spooled, so that the disk never holds more than the compact form. A file consists of
a header, the block table and the Blosc2 data.
"""

import struct
from collections.abc import Mapping
from typing import IO, Any

import numpy as np
import xxhash

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.io.compression import CompactFrame, compress_frame

from ..model import SourceFile

_MAGIC = b"\0compact"
_HEADER = struct.Struct("<8sQQ")
"""The magic bytes, a checksum of the pixels, and the length of the block table in bytes."""


def write_compact_frame(stream: IO[bytes], planes: np.ndarray) -> None:
    """Compress the uint16 `planes`, and write them to `stream`."""
    compact_value = compress_frame(planes)
    checksum = xxhash.xxh3_64_intdigest(planes.data)
    stream.write(_HEADER.pack(_MAGIC, checksum, len(compact_value["blocks"])))
    stream.write(compact_value["blocks"])
    stream.write(compact_value["blosc2"])


def is_compact_frame(file: SourceFile, content: np.ndarray) -> bool:
    """Return whether `content`, which was read from `file`, is a compact spooled frame."""
    return file.known_shape is not None and content[: len(_MAGIC)].tobytes() == _MAGIC


def decompress_spooled_frame(file: SourceFile, content: np.ndarray) -> np.ndarray:
    """Return the (4, H, W) planes of a compact spooled frame."""
    try:
        return np.asarray(CompactFrame(_parse_compact_value(file, content)))
    except UdcsitError:
        raise file.make_error(
            f"its spooled copy at {file.path} is corrupt; delete that copy, and run the same command"
        ) from None


def compress_reusing_spool(file: SourceFile, frame: np.ndarray) -> Mapping[str, Any]:
    """Return the compact form of `frame`, reusing the spooled data of its source `file` if the pixels are equal."""
    if file.known_shape != frame.shape or frame.dtype != np.uint16:
        return compress_frame(frame)
    content = file.read_bytes()
    if not is_compact_frame(file, content):
        return compress_frame(frame)
    _, checksum, _ = _HEADER.unpack_from(content.data)
    if checksum != xxhash.xxh3_64_intdigest(frame.data):
        return compress_frame(frame)
    # The buffers are copied to bytes, because `pyarrow.array` never releases a memoryview.
    compact_value = _parse_compact_value(file, content)
    return compact_value | {key: bytes(compact_value[key]) for key in ("blocks", "blosc2")}


def _parse_compact_value(file: SourceFile, content: np.ndarray) -> dict[str, Any]:
    """Return the value of a compact column, with memoryviews into `content`."""
    _, _, table_length = _HEADER.unpack_from(content.data)
    block_table, blosc2_data = np.split(content[_HEADER.size :], [table_length])
    return {"shape": file.known_shape, "dtype": "uint16", "blocks": block_table.data, "blosc2": blosc2_data.data}
