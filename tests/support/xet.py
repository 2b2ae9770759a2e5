"""The mock Hub's Xet storage, which follows the protocol's specification. The client is configured not to compress."""

import hashlib
import re
import struct

CHUNK_SIZE = 2**16
CHUNK_HEADER_SIZE = 8
SHARD_RECORD_SIZE = 48
END_OF_FILES_HASH = b"\xff" * 32


class XetStore:
    # A class attribute, because the client caches which xorbs it has uploaded for longer than one mock server runs.
    xorbs = {}  # noqa: RUF012

    def __init__(self, url, blobs):
        self.url = url
        self.blobs = blobs
        self.xet_hash_by_sha256 = {}

    def register_file(self, data):
        """Make `data` available for download, and return its Xet hash."""
        sha256 = hashlib.sha256(data).hexdigest()
        self.blobs[sha256] = data
        return self.xet_hash_by_sha256.setdefault(sha256, sha256)

    def handle_request(self, method, path, body, byte_range):
        """Return a JSON object as a dict, a binary body as bytes, or an HTTP error status as an int."""
        if path.startswith("/v1/xorbs/") and method == "POST":
            xorb_hash = path.rpartition("/")[2]
            self.xorbs[xorb_hash] = list(_iterate_chunks(body))
            return {"was_inserted": True}
        if path == "/v1/shards":
            self._register_shard(body)
            return {"result": 1}
        route = re.fullmatch(r"/v1/(reconstructions|signed)/([0-9a-f]{64})", path)
        if not route:
            return 404
        endpoint, file_hash = route.groups()
        sha256 = next(sha256 for sha256, xet_hash in self.xet_hash_by_sha256.items() if xet_hash == file_hash)
        data = self.blobs[sha256]
        chunks = [data[start : start + CHUNK_SIZE] for start in range(0, len(data), CHUNK_SIZE)]
        xorb = b"".join(map(_encode_chunk, chunks))
        if endpoint == "signed":
            return xorb
        if byte_range and byte_range.start >= len(data):
            return 416
        term = {"hash": file_hash, "range": {"start": 0, "end": len(chunks)}}
        location = {
            "url": f"{self.url}/v1/signed/{file_hash}?secret=1",
            "url_range": {"start": 0, "end": len(xorb) - 1},
        }
        return {
            "offset_into_first_range": byte_range.start if byte_range else 0,
            "terms": [{**term, "unpacked_length": len(data)}],
            "fetch_info": {file_hash: [{**term, **location}]},
        }

    def _register_shard(self, shard):
        """Reassemble each file that the Xet shard lists from the uploaded xorbs."""
        offsets = range(SHARD_RECORD_SIZE, len(shard), SHARD_RECORD_SIZE)
        records = (shard[offset : offset + SHARD_RECORD_SIZE] for offset in offsets)
        while True:
            file_hash, flags, term_count = struct.unpack_from("<32s2I", next(records))
            if file_hash == END_OF_FILES_HASH:
                return
            terms = [struct.unpack("<32s4I", next(records)) for _ in range(term_count)]
            if flags & (1 << 31):  # Skip one verification record per term.
                for _ in range(term_count):
                    next(records)
            if flags & (1 << 30):  # Skip the SHA-256 that the client computed.
                next(records)
            data = b"".join(
                b"".join(self.xorbs[_format_hash(xorb_hash)][start:end]) for xorb_hash, _, _, start, end in terms
            )
            sha256 = hashlib.sha256(data).hexdigest()
            self.blobs[sha256] = data
            self.xet_hash_by_sha256[sha256] = _format_hash(file_hash)


def _format_hash(digest):
    """Format a 32-byte hash as Xet does: four little-endian 64-bit words in hexadecimal."""
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))


def _encode_chunk(chunk):
    """Prefix the header: version 0, compressed size, compression scheme 0 (none) and uncompressed size."""
    size = len(chunk).to_bytes(3, "little")
    return b"\0" + size + b"\0" + size + chunk


def _iterate_chunks(xorb):
    offset = 0
    while xorb[offset : offset + 1] == b"\0":
        size = int.from_bytes(xorb[offset + 1 : offset + 4], "little")
        compression_scheme = xorb[offset + 4]
        assert compression_scheme == 0
        offset += CHUNK_HEADER_SIZE
        yield xorb[offset : offset + size]
        offset += size
