"""Radiance HDR scenes, which the simulator reads."""

import re
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from udcsit_datasets.errors import UdcsitError

from ..layouts.feng_s import HDR_ENCODING, HDR_WHITE_LEVEL
from ..model import Frame, FrameHeader, SourceFile, validate_frame_shape

_SUFFIXES = (".hdr", ".pic")
_MAX_HEADER_BYTES = 2**16
_HEADER_PATTERN = re.compile(rb"#\?.*?\n\n-Y\s*(?P<height>[0-9]{1,18})\s*\+X\s*(?P<width>[0-9]{1,18})\s", re.DOTALL)


@dataclass(frozen=True)
class HdrReader:
    """A reader for a Radiance image, which is stored with the encoding of Feng-S's scenes."""

    source_file: SourceFile

    def read_header(self) -> FrameHeader:
        """Return the shape and dtype, without decoding any pixels."""
        with self.source_file.path.open("rb") as file:
            match = _HEADER_PATTERN.match(file.read(_MAX_HEADER_BYTES))
        if not match:
            raise self.source_file.make_error(
                "it has no Radiance header with a '-Y height +X width' line; save it again as .hdr"
            )
        shape = (3, int(match["height"]), int(match["width"]))
        return FrameHeader(validate_frame_shape(self.source_file, shape), "float32")

    def read_frame(self) -> Frame:
        """Decode the image into RGB planes, clipped to the white level."""
        self.read_header()  # rejects an oversized image before OpenCV allocates it
        bgr = cv2.imread(str(self.source_file.path), cv2.IMREAD_UNCHANGED)
        if bgr is None or bgr.dtype != np.float32:
            raise self.source_file.make_error("cannot be decoded as a Radiance HDR image; copy or save it again")
        planes = np.ascontiguousarray(bgr[..., ::-1].transpose(2, 0, 1))
        return Frame(planes.clip(0, HDR_WHITE_LEVEL), HDR_ENCODING)


def create_hdr_readers(directory: Path) -> list[HdrReader]:
    """Create a reader for each visible Radiance file in `directory`, by name. Raise UdcsitError if there are none."""
    paths = sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in _SUFFIXES)
    if not paths:
        raise UdcsitError(f"{directory}: the source must be a dataset or a directory of .hdr or .pic scenes")
    return [HdrReader(SourceFile.from_path(path)) for path in paths]
