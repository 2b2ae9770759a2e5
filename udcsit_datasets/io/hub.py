"""Calls to the Hugging Face Hub, with timeouts, retries after transient errors, and messages that name the cause."""

import json
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import httpx2
import huggingface_hub
import tenacity
from huggingface_hub import errors

from ..errors import DatasetNotFoundError, UdcsitError
from ..format.manifest import DOWNLOAD_INSTRUCTIONS, MANIFEST_FILENAME, Shard
from .downloads import verify_or_evict_shard
from .hub_timeouts import limit_request_timeouts
from .markup import collapse_whitespace

TIMEOUT_SECONDS = 120.0
"""The maximum inactivity of a request, in seconds."""
MAX_ATTEMPTS = 10
_BACKOFF = tenacity.wait_exponential_jitter(initial=1, max=120)
"""The waits between all attempts add up to more than the five-minute window of the Hub's rate limit."""
_TRANSIENT_STATUS_CODES = (408, 409, 412, 429, 500, 502, 503, 504)
"""409 and 412 mean that another client tagged or committed first."""
_CONNECTION_ERRORS = (httpx2.ConnectError, httpx2.ConnectTimeout)

_logger = logging.getLogger("udcsit")


def call_with_retries[Result](
    repo: str, action: Callable[[], Result], retry_on_connection_error: bool = True
) -> Result:
    """Return the result of `action`, which sends requests about `repo`, and run it again after a transient error.

    Raises:
        UdcsitError: If a Hub error is permanent, or persists through all attempts.
    """

    def run_attempt() -> Result:
        with limit_request_timeouts(TIMEOUT_SECONDS):
            return action()

    def is_retryable(error: BaseException) -> bool:
        if isinstance(error, UdcsitError):
            return False
        if not retry_on_connection_error and _has_cause(error, *_CONNECTION_ERRORS):
            return False
        return _is_transient(error)

    def log_retry(state: tenacity.RetryCallState) -> None:
        error = state.outcome.exception() if state.outcome else None
        if error:
            _logger.warning("%s: %s; trying again in %.0f s", repo, _describe_error(error), state.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_retryable),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        wait=_BACKOFF,
        before_sleep=log_retry,
        reraise=True,
    )
    try:
        return retrying(run_attempt)
    except UdcsitError:
        raise
    except Exception as error:
        translated_error = _translate_error(repo, error)
        if translated_error is None:
            raise
    raise translated_error  # Outside the handler, it has no context, which could contain a signed URL.


def fetch_manifest(repo: str, revision: str | None, cache_dir: Path | None, retry_on_connection_error: bool) -> Path:
    """Download a manifest and return its path. Its directory is named after the commit, which pins later downloads."""
    if revision in (None, "main"):
        action = partial(_download_latest_manifest, repo, cache_dir)
    else:
        action = partial(_download_file, repo, MANIFEST_FILENAME, revision, cache_dir)
    return call_with_retries(repo, action, retry_on_connection_error)


def fetch_shard(repo: str, commit: str, shard: Shard, cache_dir: Path | None) -> None:
    """Download a shard unless it is cached, and verify its SHA-256. A corrupt copy is downloaded once more."""
    download_shard = partial(_download_file, repo, shard.path, commit, cache_dir)
    path = call_with_retries(repo, download_shard)
    if verify_or_evict_shard(path, shard):
        return
    if not huggingface_hub.is_offline_mode():
        path = call_with_retries(repo, partial(download_shard, force_download=True))
        if verify_or_evict_shard(path, shard):
            return
    raise UdcsitError(f"{repo}: corrupt shard: the SHA-256 of {shard.path} does not match the manifest")


def _download_file(
    repo: str, filename: str, revision: str | None, cache_dir: Path | None, force_download: bool = False
) -> Path:
    path = huggingface_hub.hf_hub_download(
        repo, filename, repo_type="dataset", revision=revision, cache_dir=cache_dir, force_download=force_download
    )
    return Path(path)


def _download_latest_manifest(repo: str, cache_dir: Path | None) -> Path:
    """Download the manifest of the main branch.

    `hf_hub_download` falls back to its cache after any failure, which is correct only for an immutable tag. The latest
    commit is therefore requested separately.
    """
    url = huggingface_hub.hf_hub_url(repo, MANIFEST_FILENAME, repo_type="dataset")
    latest_commit = None
    try:
        latest_commit = huggingface_hub.get_hf_file_metadata(url).commit_hash
    except errors.OfflineModeIsEnabled:
        pass
    except _CONNECTION_ERRORS:
        _logger.warning("%s: the Hub cannot be reached, so only the cache can be used", repo)
    path = _download_file(repo, MANIFEST_FILENAME, None, cache_dir)
    if latest_commit in (None, path.parent.name):
        return path
    return _download_file(repo, MANIFEST_FILENAME, latest_commit, cache_dir)


def is_xet_error(error: BaseException) -> bool:
    """Return whether Xet, the default transfer backend, raised `error`. It raises built-in types with only a text."""
    if type(error) not in (ConnectionError, RuntimeError, TimeoutError):
        return False
    stack_frames = traceback.extract_tb(error.__traceback__)
    return bool(stack_frames) and "xet" in stack_frames[-1].name


def _iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error`, followed by its chain of `__cause__`."""
    while error:
        yield error
        error = error.__cause__


def _find_cause[Error](error: BaseException, error_type: type[Error]) -> Error | None:
    """Return the first instance of `error_type` among `error` and its causes."""
    return next((cause for cause in _iterate_causes(error) if isinstance(cause, error_type)), None)


def _has_cause(error: BaseException, *error_types: type[BaseException]) -> bool:
    return any(isinstance(cause, error_types) for cause in _iterate_causes(error))


def _get_status_code(error: BaseException) -> int | None:
    for cause in _iterate_causes(error):
        if isinstance(cause, errors.HfHubHTTPError):
            return cause.response.status_code
        if is_xet_error(cause):
            status_match = re.search(r"\b([45][0-9]{2}) [A-Z]", str(cause))
            if status_match:
                return int(status_match[1])
    return None


def _is_transient(error: BaseException) -> bool:
    """Return whether `error` has a transient HTTP status or, if it has no status, is an interrupted transfer."""
    if status_code := _get_status_code(error):
        return status_code in _TRANSIENT_STATUS_CODES
    # A proxy's error page causes JSONDecodeError.
    if _has_cause(error, httpx2.TransportError, json.JSONDecodeError):
        return True
    return any(is_xet_error(cause) and "No space left" not in str(cause) for cause in _iterate_causes(error))


def _describe_error(error: BaseException) -> str:
    """Describe `error` in one clause, without any URL that may be signed."""
    details = ""
    if http_error := _find_cause(error, errors.HfHubHTTPError):
        details = http_error.server_message or ""
    elif is_xet_error(error):
        details = str(error)
    details = re.sub(r"https?://\S*(\?|/v[0-9]/)\S*", "…", details)
    details = collapse_whitespace(details)
    if status_code := _get_status_code(error):
        return f"the Hub answered {status_code} ({details})" if details else f"the Hub answered {status_code}"
    if _has_cause(error, httpx2.TimeoutException):
        return "the request to the Hub timed out"
    return f"the transfer failed ({details})" if details else "the Hub cannot be reached"


def _translate_error(repo: str, error: BaseException) -> UdcsitError | None:
    """Return a UdcsitError with the cause of `error` and its fix, or None if `error` is unrelated to the Hub."""
    status_code = _get_status_code(error)
    description = _describe_error(error)
    if _has_cause(error, errors.OfflineModeIsEnabled):
        return DatasetNotFoundError(f"{repo}: not a local directory, and not in the cache, and HF_HUB_OFFLINE is set")
    if _has_cause(error, errors.GatedRepoError):
        return UdcsitError(f"{repo}: it is gated: {description}. Request access on its page, and run `hf auth login`")
    if revision_error := _find_cause(error, errors.RevisionNotFoundError):
        requested_revision = revision_error.response.url.path.split("/")[-2]
        return DatasetNotFoundError(f"{repo}: the Hub repo has no revision {requested_revision!r}")
    if _has_cause(error, errors.RemoteEntryNotFoundError):
        return DatasetNotFoundError(f"{repo}: the Hub repo lacks a dataset's files: {description}")
    if _has_cause(error, errors.RepositoryNotFoundError):
        return DatasetNotFoundError(
            f"{repo}: not a local directory, and on the Hub there is no such repo, "
            f"or it is private and needs `hf auth login`. {DOWNLOAD_INSTRUCTIONS}"
        )
    if status_code == 401 or _has_cause(error, errors.LocalTokenNotFoundError):
        return UdcsitError(f"{repo}: the Hub rejected your token; run `hf auth login` with a token that has access")
    if status_code == 403 and re.search("storage|quota", description, re.IGNORECASE):
        return UdcsitError(
            f"{repo}: the account's storage is full: {description}. Free some storage, or use another account"
        )
    if status_code == 429:
        return UdcsitError(
            f"{repo}: too many requests: {description}. Wait five minutes, and run the same command again"
        )
    if _is_transient(error):
        return UdcsitError(f"{repo}: {description}. Run the same command again to resume")
    if status_code or is_xet_error(error):
        return UdcsitError(f"{repo}: {description}")
    return None
