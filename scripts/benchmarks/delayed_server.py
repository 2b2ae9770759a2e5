"""An HTTP server on loopback that simulates a remote link: every response is delayed, and all share one bandwidth.

Usage: python scripts/benchmarks/delayed_server.py DIRECTORY DELAY_SECONDS BYTES_PER_SECOND [multipart]

It prints its port. `GET /byte-count` returns the number of bytes that it has sent for files. With `multipart`, it
answers a request for several ranges as nginx does. Otherwise it sends the entire file, as S3 does.
"""

import asyncio
import mmap
import re
import sys
from functools import cache
from pathlib import Path

REQUEST_PATTERN = re.compile(rb"(\w+) /(\S*)")
RANGE_PATTERN = re.compile(rb"range: bytes=([\d,-]+)", re.IGNORECASE)
SEGMENT_BYTES = 2**20
BOUNDARY = "00000000000000000001"


class Link:
    """The shared link, which sends one segment after another."""

    def __init__(self, delay_seconds, bytes_per_second):
        self.delay_seconds = delay_seconds
        self.bytes_per_second = bytes_per_second
        self.busy_until = 0.0
        self.sent_byte_count = 0

    def send_response(self, transport, head, body):
        """Send a response after the delay."""
        self._queue_segment(transport, head, memoryview(body), self.delay_seconds)

    def _queue_segment(self, transport, head, body, delay_seconds):
        """Write the first segment of `body` once the link has transmitted it, behind all earlier segments."""
        loop = asyncio.get_running_loop()
        transmission_seconds = min(len(body), SEGMENT_BYTES) / self.bytes_per_second
        self.busy_until = max(self.busy_until, loop.time() + delay_seconds) + transmission_seconds
        loop.call_at(self.busy_until, self._write_segment, transport, head, body)

    def _write_segment(self, transport, head, body):
        segment = body[:SEGMENT_BYTES]
        self.sent_byte_count += len(segment)
        if transport.is_closing():
            return
        transport.writelines(filter(None, [head, segment]))
        if len(body) > SEGMENT_BYTES:
            self._queue_segment(transport, b"", body[SEGMENT_BYTES:], 0)


class Connection(asyncio.Protocol):
    """One client's connection. A protocol needs much less CPU time than a stream, and the clients share the cores."""

    def __init__(self, directory, link, supports_multipart):
        self.directory = directory
        self.link = link
        self.supports_multipart = supports_multipart
        self.buffer = b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        *requests, self.buffer = (self.buffer + data).split(b"\r\n\r\n")
        for request in requests:
            method, path = REQUEST_PATTERN.match(request).groups()
            status, headers, body = self.build_response(path.decode(), request)
            head = f'HTTP/1.1 {status} -\r\nETag: "1"\r\n{headers}Content-Length: {len(body)}\r\n\r\n'.encode()
            self.link.send_response(self.transport, head, b"" if method == b"HEAD" else body)

    def build_response(self, path, request):
        """Return the status, the additional headers and the body of the response."""
        if path == "byte-count":
            return 200, "", str(self.link.sent_byte_count).encode()
        try:
            content = map_file(self.directory, path)
        except OSError:
            return 404, "", b""
        range_match = RANGE_PATTERN.search(request)
        parts = [read_range(content, text) for text in range_match[1].split(b",")] if range_match else []
        if len(parts) == 1:
            return 206, *parts[0]
        if not parts or not self.supports_multipart:
            return 200, "", content
        pieces = []
        for header, body in parts:
            pieces += [f"\r\n--{BOUNDARY}\r\n{header}\r\n".encode(), body]
        pieces.append(f"\r\n--{BOUNDARY}--\r\n".encode())
        return 206, f"Content-Type: multipart/byteranges; boundary={BOUNDARY}\r\n", b"".join(pieces)


@cache
def map_file(directory, path):
    with (directory / path).open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))


def read_range(content, text):
    """Return the Content-Range header and the bytes of a range such as `0-9`, `10-` or `-10`."""
    first, last = text.split(b"-")
    start = int(first) if first else len(content) - int(last)
    stop = min(int(last) + 1, len(content)) if first and last else len(content)
    return f"Content-Range: bytes {start}-{stop - 1}/{len(content)}\r\n", content[start:stop]


async def serve_directory(directory, link, supports_multipart):
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(directory, link, supports_multipart), "127.0.0.1", 0, backlog=1024
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    link = Link(float(sys.argv[2]), float(sys.argv[3]))
    asyncio.run(serve_directory(Path(sys.argv[1]), link, "multipart" in sys.argv[4:]))
