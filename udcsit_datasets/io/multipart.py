"""The `multipart/byteranges` body with which an HTTP server answers a request for several ranges (RFC 9110, 14.6).

aiohttp's reader searches every part for the boundary in Python, whereas the length of each part is known here.
"""

import re
from collections.abc import Sequence
from itertools import pairwise

from .remote import Span

_MAX_RANGES = 32
"""Servers limit the number of ranges, and each range occupies one of the client's bulk slots."""
_MAX_PART_HEADER_BYTES = 1024
"""A server may merge ranges whose gap is smaller than the header of a part."""
_CONTENT_TYPE_PATTERN = re.compile(r'multipart/byteranges\s*;\s*boundary="?([!#-:<-~]+)', re.IGNORECASE)
_CONTENT_RANGE_PATTERN = re.compile(rb"\r\ncontent-range: *([^\r]*)", re.IGNORECASE)


def can_request_together(spans: Sequence[Span]) -> bool:
    """Return whether a server that supports several ranges would send each of `spans` as its own part."""
    return (
        1 < len(spans) <= _MAX_RANGES
        and all(start < stop for start, stop in spans)
        and all(next_start - stop >= _MAX_PART_HEADER_BYTES for (_, stop), (next_start, _) in pairwise(spans))
    )


def compute_max_body_bytes(spans: Sequence[Span]) -> int:
    """Return the size that a body with only the parts for `spans` does not exceed."""
    return sum(stop - start + _MAX_PART_HEADER_BYTES for start, stop in spans)


def split_multipart_body(body: bytes, content_type: str, size: int, spans: Sequence[Span]) -> list[memoryview] | None:
    """Return the parts of `body`, or None unless they are exactly `spans` of a file of `size` bytes, in that order."""
    boundary_match = _CONTENT_TYPE_PATTERN.match(content_type)
    if boundary_match is None:
        return None
    delimiter = b"--" + boundary_match[1].encode()
    position = body.find(delimiter)
    if position < 0:
        return None
    view = memoryview(body)
    parts = []
    for start, stop in spans:
        header_stop = body.find(b"\r\n\r\n", position)
        range_match = _CONTENT_RANGE_PATTERN.search(body, position, header_stop)
        if range_match is None or range_match[1] != b"bytes %d-%d/%d" % (start, stop - 1, size):
            return None
        part_start = header_stop + 4
        position = part_start + stop - start
        if not body.startswith(b"\r\n" + delimiter, position):
            return None
        parts.append(view[part_start:position])
    return parts
