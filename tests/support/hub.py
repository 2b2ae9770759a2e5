"""A mock Hugging Face Hub on loopback, with error injection. The real client sends its requests to it."""

import base64
import hashlib
import json
import os
import re
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlparse

import yaml

from .http_server import FileServer, create_file_response, parse_byte_range
from .xet import XetStore

DEFAULT_LICENSES = ("cc0-1.0", "cc-by-4.0", "cc-by-nc-sa-4.0", "mit", "unknown", "other")
MAX_COMMIT_LINES = 100
STALL_SECONDS = 60
REPO_ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+?)(?:\.git)?(?:/([a-z-]+)(?:/([^/]+))?(?:/(.*))?)?")
XET_TOKEN_HEADERS = {"casUrl": "X-Xet-Cas-Url", "accessToken": "X-Xet-Access-Token", "exp": "X-Xet-Token-Expiration"}


class HubHttpError(Exception):
    def __init__(self, status, code="", message="", commit=None, body=None):
        self.status = status
        self.body = json.dumps(body or {"error": message or code}).encode()
        headers = {"X-Error-Code": code, "X-Error-Message": message or code, "X-Repo-Commit": commit}
        self.headers = {name: value for name, value in headers.items() if value}


@dataclass
class Repo:
    """A repository. `commits` maps each commit hash to its files, and `tags` maps each tag to a commit hash."""

    private: bool
    commits: dict = field(default_factory=dict)
    tags: dict = field(default_factory=dict)
    head: str = ""
    gated: bool = False

    def add_commit(self, files):
        self.head = hashlib.sha1(uuid.uuid4().bytes).hexdigest()
        self.commits[self.head] = files

    def resolve_revision(self, revision):
        """Return the commit hash for a branch, tag or commit hash."""
        commit_hash = self.head if revision in (None, "main") else self.tags.get(revision, revision)
        if commit_hash not in self.commits:
            raise HubHttpError(404, "RevisionNotFound")
        return commit_hash

    def get_files(self, revision):
        """Return the stored dict from path to content, not a copy."""
        return self.commits[self.resolve_revision(revision)]


class SignedUrlServer(FileServer):
    """A content delivery network on its own origin, which accepts only the signatures that have not expired."""

    def __init__(self):
        super().__init__()
        self._valid_queries = set()
        self.is_authorized = lambda request: request.query in self._valid_queries

    def create_signed_url(self, path, content):
        """Serve `content`, and return its URL. Normalizing the URL's percent-encoding invalidates the signature."""
        query = f"Signature={uuid.uuid4().hex}%2F%7E"
        self.files[path] = content
        self._valid_queries.add(query)
        return f"{self.url}/{path}?{query}"

    def expire_signatures(self):
        self._valid_queries.clear()


class MockHub(ThreadingHTTPServer):
    """The mock server, which listens on the port of HF_ENDPOINT.

    `injected_errors` is a list of (pattern, error). A request consumes the first entry whose pattern matches its
    "METHOD /path". The error is one of:

    - an int: respond with this HTTP status.
    - "disconnect": close the connection without handling the request.
    - "stall": do the same after STALL_SECONDS.
    - "drop_response": handle the request, then close the connection without a response.
    - a function: call it, then handle the request.
    - None: handle the request normally.

    If `signed_url_server` is set to a `SignedUrlServer`, requests for shards are redirected to it.
    """

    def __init__(self):
        self.url = os.environ["HF_ENDPOINT"]
        super().__init__(("127.0.0.1", urlparse(self.url).port), HubRequestHandler)
        self.token = os.environ["HF_TOKEN"]
        self.repos = {}
        self.blobs = {}
        self.xet = XetStore(self.url, self.blobs)
        self.allowed_licenses = DEFAULT_LICENSES
        self.is_storage_full = False
        self.signed_url_server = None
        self.injected_errors = []
        self.request_log = []
        self.lock = threading.RLock()
        self.shutdown_event = threading.Event()

    def create_repo(self, repo_id, private=True, files=()):
        self.repos[repo_id] = Repo(private)
        self.repos[repo_id].add_commit({".gitattributes": b"*.arrow filter=lfs", **dict(files)})

    def pop_injected_error(self, request_line):
        """Remove and return the first injected error that matches `request_line`, or return None."""
        for index, (pattern, error) in enumerate(self.injected_errors):
            if re.search(pattern, request_line):
                del self.injected_errors[index]
                return error
        return None

    def handle_api_request(self, method, path, query, body):
        """Return a JSON value, or (content, headers) for a file."""
        if path == "/api/validate-yaml":
            return self._handle_validate_yaml(json.loads(body))
        if path == "/api/repos/create":
            return self._handle_create_repo(json.loads(body))
        if path.startswith("/blobs/"):
            sha256 = path.removeprefix("/blobs/")
            assert hashlib.sha256(body).hexdigest() == sha256
            self.blobs[sha256] = body
            return {}

        route = REPO_ROUTE.fullmatch(path)
        if not route or route[1] not in self.repos:
            raise HubHttpError(404, "RepoNotFound")
        repo_id, action, revision, file_path = (part and unquote(part) for part in route.groups())
        repo = self.repos[repo_id]
        if repo.gated and action == "resolve":
            raise HubHttpError(403, "GatedRepo", "Access to this dataset is restricted")
        if action in ("info", "xet-write-token") and self.is_storage_full:
            raise HubHttpError(403, message="Private repository storage limit reached, please upgrade your plan")
        if action in ("xet-read-token", "xet-write-token"):
            return {"casUrl": self.url, "accessToken": "xet-token", "exp": int(time.time()) + 3600}
        if action == "info":
            return self._handle_lfs_batch(json.loads(body))
        if action == "refs":
            return _list_refs(repo)

        commit_hash = repo.resolve_revision(revision)
        files = repo.commits[commit_hash]
        if action in (None, "revision"):
            return {
                "id": repo_id,
                "sha": commit_hash,
                "private": repo.private,
                "siblings": [_describe_sibling(name, data) for name, data in files.items()],
                "usedStorage": sum(map(len, self.blobs.values())),
            }
        if action == "resolve":
            return self._handle_download(repo_id, commit_hash, file_path)
        if action == "tree":
            recursive = query.get("recursive", [""])[0].lower() == "true"
            return _list_tree(files, file_path or "", recursive)
        if action == "paths-info":
            requested_paths = parse_qs(body.decode())["paths"]
            return [entry for entry in _list_tree(files, "", recursive=True) if entry["path"] in requested_paths]
        if action == "preupload":
            return _list_upload_modes(files, json.loads(body))
        if action == "tag":
            tag = json.loads(body)["tag"]
            if tag in repo.tags:
                raise HubHttpError(409, "Conflict")
            repo.tags[tag] = commit_hash
            return {}
        assert (method, action) == ("POST", "commit")
        repo.add_commit(self._apply_operations(repo, files, body))
        return {"commitOid": repo.head, "commitUrl": f"{self.url}/datasets/{repo_id}/commit/{repo.head}"}

    def _handle_validate_yaml(self, payload):
        try:
            self._validate_card(payload["content"])
        except HubHttpError as error:  # `DatasetCard.validate` requests text/plain.
            error.body = error.headers["X-Error-Message"].encode()
            error.headers["Content-Type"] = "text/plain"
            raise
        return {"errors": [], "warnings": []}

    def _handle_create_repo(self, payload):
        repo_id = f"{payload['organization']}/{payload['name']}"
        if repo_id not in self.repos:
            self.create_repo(repo_id, private=payload.get("private", payload.get("visibility") == "private"))
        return {"url": f"{self.url}/datasets/{repo_id}"}

    def _handle_lfs_batch(self, payload):
        for lfs_object in payload["objects"]:
            if lfs_object["oid"] not in self.blobs:
                lfs_object["actions"] = {"upload": {"href": f"{self.url}/blobs/{lfs_object['oid']}"}}
        return {"transfer": "basic", "objects": payload["objects"]}

    def _handle_download(self, repo_id, commit_hash, path):
        files = self.repos[repo_id].commits[commit_hash]
        if path not in files:
            raise HubHttpError(404, "EntryNotFound", commit=commit_hash)
        headers = {"X-Repo-Commit": commit_hash, "ETag": f'"{hashlib.sha256(files[path]).hexdigest()}"'}
        if path.endswith(".arrow"):
            headers["X-Xet-Hash"] = self.xet.register_file(files[path])
            headers["X-Xet-Refresh-Route"] = f"{self.url}/api/datasets/{repo_id}/xet-read-token/{commit_hash}"
            if self.signed_url_server:
                headers["Location"] = self.signed_url_server.create_signed_url(path, files[path])
                headers["X-Linked-Etag"] = headers.pop("ETag")
                headers["X-Linked-Size"] = len(files[path])
        return files[path], headers

    def _validate_card(self, card, files=None):
        """Raise HubHttpError if the card's licence is invalid. If `files` is given, "other" requires LICENSE in it."""
        metadata = yaml.safe_load(card.split("---\n")[1]) if card.startswith("---\n") else {}
        license_id = metadata.get("license", "mit")
        messages = []
        if license_id not in self.allowed_licenses:
            messages.append(f'"license" must be one of {self.allowed_licenses}')
        if license_id == "other":
            if not re.fullmatch(r"[a-z0-9.-]+", metadata.get("license_name", "")):
                messages.append('"license_name" is not valid')
            if files is not None and "LICENSE" not in files:
                messages.append("there is no LICENSE")
        if messages:
            errors = [{"message": message} for message in messages]
            raise HubHttpError(400, message=messages[0], body={"errors": errors})

    def _apply_operations(self, repo, parent_files, body):
        """Return the files after the operations in `body`, a commit request with one JSON object per line."""
        lines = body.splitlines()
        if len(lines) > MAX_COMMIT_LINES:
            raise HubHttpError(413, message="Too many files in one commit")
        files = dict(parent_files)
        for operation in map(json.loads, lines):
            value = operation["value"]
            match operation["key"]:
                case "header":
                    if value.get("parentCommit") != repo.head:
                        raise HubHttpError(412, "PreconditionFailed")
                case "deletedFile":
                    del files[value["path"]]
                case "lfsFile":
                    files[value["path"]] = self.blobs[value["oid"]]
                case _:
                    files[value["path"]] = base64.b64decode(value["content"])
        self._validate_card(files.get("README.md", b"").decode(), files)
        return files


def _list_refs(repo):
    return {
        "branches": [{"name": "main", "ref": "refs/heads/main", "targetCommit": repo.head}],
        "converts": [],
        "tags": [
            {"name": tag, "ref": f"refs/tags/{tag}", "targetCommit": commit_hash}
            for tag, commit_hash in repo.tags.items()
        ],
    }


def _list_upload_modes(files, payload):
    gitignore = payload.get("gitIgnore", files.get(".gitignore", b"").decode())
    paths = [file["path"] for file in payload["files"]]
    return {
        "files": [
            {
                "path": path,
                "uploadMode": "lfs" if path.endswith(".arrow") else "regular",
                "shouldIgnore": _is_ignored(path, gitignore),
            }
            for path in paths
        ]
    }


def _is_ignored(path, gitignore):
    """Apply .gitignore's globs, directory patterns, anchors and negation. The last pattern that matches decides."""
    file = PurePosixPath(path)
    directories = list(file.parents)[:-1]
    is_ignored = False
    for line in gitignore.splitlines():
        pattern = line.strip().removeprefix("!")
        if not pattern or line.startswith("#"):
            continue
        candidates = directories if pattern.endswith("/") else [file, *directories]
        is_anchored = "/" in pattern.rstrip("/")
        glob = pattern.strip("/") if is_anchored else f"**/{pattern.rstrip('/')}"
        if any(candidate.full_match(glob) for candidate in candidates):
            is_ignored = not line.startswith("!")
    return is_ignored


def _compute_blob_id(data):
    return hashlib.sha1(f"blob {len(data)}\0".encode() + data).hexdigest()


def _describe_sibling(path, data):
    """Return a file's entry in the `siblings` list of a repository's info."""
    entry = {"rfilename": path, "blobId": _compute_blob_id(data)}
    if ".arrow" in path:
        entry["lfs"] = {"size": len(data), "sha256": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    return entry


def _describe_file(path, data):
    """Return a file's entry in a tree listing."""
    entry = {"type": "file", "size": len(data), "oid": _compute_blob_id(data)}
    if path.endswith(".arrow"):
        entry["lfs"] = {"size": len(data), "oid": hashlib.sha256(data).hexdigest(), "pointerSize": 130}
    return entry


def _list_tree(files, directory, recursive):
    entries = {path: _describe_file(path, data) for path, data in files.items()}
    entries |= {path.partition("/")[0]: {"type": "directory", "oid": "0"} for path in files if "/" in path}
    paths = [path for path in entries if path.rpartition("/")[0] == directory or (recursive and not directory)]
    if not paths:
        raise HubHttpError(404, "EntryNotFound")
    return [{"path": path, **entries[path]} for path in paths]


class HubRequestHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve_request(self):
        hub = self.server
        url = urlparse(self.path)
        body = self._read_body()
        request_line = f"{self.command} {url.path}"
        with hub.lock:
            hub.request_log.append(request_line)
            injected_error = hub.pop_injected_error(request_line)
        if injected_error == "disconnect":
            return
        if injected_error == "stall":
            hub.shutdown_event.wait(STALL_SECONDS)
            return
        if callable(injected_error):
            injected_error()

        byte_range = parse_byte_range(self.headers["Range"])
        try:
            if isinstance(injected_error, int):
                raise HubHttpError(injected_error, message="Injected error")
            with hub.lock:
                response = self._route_request(url, body, byte_range)
        except HubHttpError as error:
            self._write_response(error.status, error.body, {"Content-Type": "application/json", **error.headers})
            return
        if injected_error == "drop_response":
            return

        if isinstance(response, tuple):
            content, headers = response
            if "Location" in headers:
                self._write_response(302, b"", headers)
            else:
                file_response = create_file_response(content, byte_range)
                self._write_response(file_response.status, file_response.body, headers | file_response.headers)
        else:
            headers = {header: response[key] for key, header in XET_TOKEN_HEADERS.items() if key in response}
            self._write_response(200, json.dumps(response).encode(), {"Content-Type": "application/json", **headers})

    do_GET = do_HEAD = do_POST = do_PUT = _serve_request

    def _read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while True:
            size = int(self.rfile.readline(), 16)
            chunks.append(self.rfile.read(size))
            self.rfile.read(2)  # CRLF
            if size == 0:
                return b"".join(chunks)

    def _route_request(self, url, body, byte_range):
        """Return a JSON value, or (content, headers) for a file."""
        hub = self.server
        if re.match(r"/v[0-9]/", url.path):
            response = hub.xet.handle_request(self.command, url.path, body, byte_range)
            if isinstance(response, int):
                raise HubHttpError(response)
            return (response, {}) if isinstance(response, bytes) else response
        # `DatasetCard.validate` sends no token.
        requires_token = self.command != "PUT" and url.path != "/api/validate-yaml"
        if requires_token and self.headers.get("Authorization") != f"Bearer {hub.token}":
            raise HubHttpError(401, message="Invalid credentials in Authorization header")
        return hub.handle_api_request(self.command, url.path, parse_qs(url.query), body)

    def _write_response(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
