"""Recognition of URLs, and removal of the credentials in them."""

import re
from os import PathLike, fspath
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..errors import UdcsitError

NAME_PATTERN = r"[A-Za-z0-9_][A-Za-z0-9._-]*"
"""The pattern of a tag, and of each half of a Hub repo id."""

# One slash after the scheme is sufficient, since `Path` collapses the two.
_URL_PATTERN = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_HUB_URL_PATTERN = re.compile(r"hf:/|(https?:/+)?(www\.)?(huggingface|hf)\.co/", re.IGNORECASE)
_BUCKET_URL_PATTERN = re.compile(r"(s3a?|gs|gcs)://", re.IGNORECASE)
_USER_INFO_PATTERN = re.compile(
    r"""
    (?P<scheme>[^/]*/+)
    (?:
        [^/?]*@(?=[^/]*/|[^/?]*\.[a-z]{2,}(?:[:?]|$))  # a user, before a host with a path or with a domain name
        | [^/:?@\[]*:(?![0-9]*(?:[/?]|$))[^@]*@(?:[^/?]*@)?  # a password, which may contain "/" or "?"
    )
    """,
    re.VERBOSE,
)


def is_url(location: str | PathLike[str]) -> bool:
    """Return whether `location` starts with a URL scheme."""
    return bool(_URL_PATTERN.match(fspath(location)))


def is_bucket_url(url: str) -> bool:
    """Return whether `url` is in an S3 or Google Cloud Storage bucket."""
    return bool(_BUCKET_URL_PATTERN.match(url))


def is_http_url(url: str) -> bool:
    """Return whether `url` has the scheme http or https."""
    return url.lower().startswith(("http:", "https:"))


def redact_url(location: str | PathLike[str]) -> str:
    """Return `location` without the user, password and query of a URL. A path is returned unchanged."""
    text = fspath(location)
    if not is_url(text):
        return text
    if match := _USER_INFO_PATTERN.match(text):
        text = match["scheme"] + text[match.end() :]
    return text.partition("?")[0]


def split_url_tag(url: str) -> tuple[str, str | None]:
    """Return `url` without the `@tag` at the end of its path or of a bucket's name, and that tag or None."""
    location, query_separator, query = url.partition("?")
    untagged_location, separator, tag = location.rpartition("@")
    has_path = "/" in untagged_location.partition("://")[2]
    if separator and re.fullmatch(NAME_PATTERN, tag) and (has_path or is_bucket_url(url)):
        return untagged_location + query_separator + query, tag
    return url, None


def validate_url(url: str | PathLike[str]) -> None:
    """Raise UdcsitError if `url` is a Path, has a malformed scheme, or names a bucket and has credentials."""
    if not isinstance(url, str):
        raise UdcsitError(f"{redact_url(url)}: a URL must be a str, since a Path removes one of its slashes")
    scheme, _, path = url.partition(":")
    if not (scheme.islower() and path.startswith("//")):
        raise UdcsitError(f"{redact_url(url)}: the URL must start with {scheme.lower()}://")
    if is_bucket_url(url) and redact_url(url) != url:
        raise UdcsitError(
            f"{redact_url(url)}: a bucket's URL takes no credentials or query; set them in the environment, "
            "as in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or in `storage_options`"
        )


def resolve_file_url(location: str | PathLike[str]) -> str | PathLike[str]:
    """Return the absolute path of a `file://` URL. Any other location is returned unchanged."""
    text = fspath(location)
    if not text.lower().startswith("file:/"):
        return location
    parts = urlsplit(text)
    if parts.netloc not in ("", "localhost"):
        raise UdcsitError(f"{redact_url(text)}: a file URL must have an absolute path, as in file:///data/udcsit")
    return str(Path(unquote(parts.path)))


def validate_not_hub_url(location: str | PathLike[str]) -> None:
    """Raise UdcsitError if `location` is a URL on the Hub, whose repos are named by their id."""
    text = fspath(location)
    if _HUB_URL_PATTERN.match(text):
        repo_match = re.search(f"datasets/({NAME_PATTERN}/{NAME_PATTERN})", text)
        repo = repo_match[1] if repo_match else "owner/name"
        raise UdcsitError(f"{redact_url(text).partition('?')[0]}: that is a URL; write the repo as {repo}")


def validate_not_url(location: str | PathLike[str]) -> None:
    """Raise UdcsitError if `location`, which is a source of a build, is a URL."""
    validate_not_hub_url(location)
    if is_url(location):
        raise UdcsitError(
            f"{redact_url(location)}: that is a URL; pass a local directory, or a Hub repo as owner/name. "
            "To copy a dataset to a local directory, run `udcsit publish URL ./DIRECTORY --tag TAG`"
        )


def validate_local_path(argument: str, path: str | PathLike[str]) -> None:
    """Raise UdcsitError if `path`, the value of `argument`, is a URL."""
    if is_url(path):
        raise UdcsitError(f"{redact_url(path)}: that is a URL, and {argument} must be a local path")
