"""A file server on loopback, with byte ranges, a request log, and injected delays and errors."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

BOUNDARY = "00000000000000000001"


@dataclass(frozen=True)
class Request:
    path: str
    query: str
    headers: dict
    byte_range: range | None

    @property
    def multipart_ranges(self):
        """The ranges of a request for more than one, or else an empty list."""
        texts = self.headers.get("Range", "").removeprefix("bytes=").split(",")
        return [parse_byte_range(f"bytes={text}") for text in texts] if len(texts) > 1 else []


@dataclass
class Response:
    """A response that an injected error may modify. `sent_bytes` truncates the body after its length is declared."""

    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    sent_bytes: int | None = None


@dataclass
class InjectedError:
    handler: Callable
    path_pattern: str
    offset: int | None
    remaining_count: float

    def is_match(self, request):
        has_offset = self.offset is None or request.byte_range is None or self.offset in request.byte_range
        return self.remaining_count > 0 and has_offset and re.search(self.path_pattern, request.path)


class FileServer(ThreadingHTTPServer):
    """A server for `files`, which maps paths to contents. It runs for the duration of a `with` block.

    Attributes:
        delay_seconds: The delay before each response.
        is_authorized: A predicate of a `Request`. If it is false, the status is 403.
        supports_multipart: Whether it sends several ranges as nginx does, instead of the entire file as S3 does.
    """

    request_queue_size = 256

    def __init__(self, files=()):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = dict(files)
        self.delay_seconds = 0
        self.is_authorized = lambda request: True
        self.supports_multipart = False
        self.request_log = []
        self.injected_errors = []
        self.shutdown_event = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.002}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown_event.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Ignore clients that disconnect."""

    def add_directory(self, directory, name="udcsit"):
        """Serve a copy of the files in `directory` under `name`, and return their URL."""
        for path in directory.rglob("*"):
            if path.is_file():
                self.files[f"{name}/{path.relative_to(directory)}"] = path.read_bytes()
        return f"{self.url}/{name}"

    def inject_error(self, handler, path_pattern="", offset=None, count=1):
        """Apply `handler` to the next `count` requests that match `path_pattern` and include the byte at `offset`.

        `handler(server, request, response)` returns the response to send, or None to close the connection.
        """
        injected_error = InjectedError(handler, path_pattern, offset, count)
        self.injected_errors.append(injected_error)
        return injected_error

    def list_requests(self, path_pattern):
        return [request for request in self.request_log if re.search(path_pattern, request.path)]

    def handle_file_request(self, request):
        """Return the `Response` to `request`, or None to close the connection."""
        with self._lock:
            self.request_log.append(request)
            injected_error = next((error for error in self.injected_errors if error.is_match(request)), None)
            if injected_error:
                injected_error.remaining_count -= 1
        self.shutdown_event.wait(self.delay_seconds)
        response = self._create_response(request)
        return injected_error.handler(self, request, response) if injected_error else response

    def _create_response(self, request):
        if not self.is_authorized(request):
            return Response(403)
        if request.path not in self.files:
            return Response(404)
        if self.supports_multipart and request.multipart_ranges:
            return create_multipart_response(self.files[request.path], request.multipart_ranges)
        return create_file_response(self.files[request.path], request.byte_range)


def parse_byte_range(header):
    """Return a Range header as a range, or None if there is none."""
    match = re.fullmatch(r"bytes=(\d+)-(\d*)", header or "")
    if not match:
        return None
    return range(int(match[1]), int(match[2]) + 1 if match[2] else 2**62)


def create_file_response(content, byte_range):
    if byte_range is None:
        return Response(200, content)
    body = content[byte_range.start : byte_range.stop]
    if not body:
        return Response(416, headers={"Content-Range": f"bytes */{len(content)}"})
    last_offset = byte_range.start + len(body) - 1
    return Response(206, body, {"Content-Range": f"bytes {byte_range.start}-{last_offset}/{len(content)}"})


def create_multipart_response(content, byte_ranges):
    body = b""
    for byte_range in byte_ranges:
        part = create_file_response(content, byte_range)
        headers = f"Content-Type: application/octet-stream\r\nContent-Range: {part.headers['Content-Range']}\r\n"
        body += f"\r\n--{BOUNDARY}\r\n{headers}\r\n".encode() + part.body
    body += f"\r\n--{BOUNDARY}--\r\n".encode()
    return Response(206, body, {"Content-Type": f"multipart/byteranges; boundary={BOUNDARY}"})


def respond_with_status(status, headers=()):
    """Return a handler that responds with `status` and no body."""
    return lambda server, request, response: Response(status, headers=dict(headers))


def corrupt_byte(offset, xor_mask=0xFF):
    """Return a handler that changes the byte at `offset` of the file."""

    def handle_request(server, request, response):
        body = bytearray(response.body)
        body[offset - (request.byte_range.start if request.byte_range else 0)] ^= xor_mask
        return Response(response.status, bytes(body), response.headers)

    return handle_request


def close_connection(server, request, response):
    return None


def stall_response(server, request, response):
    server.shutdown_event.wait()


def truncate_transfer(server, request, response):
    return Response(response.status, response.body, response.headers, sent_bytes=len(response.body) // 2)


def send_short_body(server, request, response):
    return Response(response.status, response.body[:-1], response.headers)


def send_shifted_range(server, request, response):
    shifted_range = range(request.byte_range.start + 2, request.byte_range.stop + 2)
    return create_file_response(server.files[request.path], shifted_range)


def ignore_range(server, request, response):
    return Response(200, server.files[request.path])


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        url = urlsplit(self.path)
        request = Request(unquote(url.path[1:]), url.query, dict(self.headers), parse_byte_range(self.headers["Range"]))
        response = None if self.server.shutdown_event.is_set() else self.server.handle_file_request(request)
        self.close_connection = response is None or response.sent_bytes is not None
        if response is None:
            return
        self.send_response(response.status)
        for name, value in {"Content-Length": len(response.body), **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(response.body[: response.sent_bytes])
