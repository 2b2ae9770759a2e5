"""URLs as arguments of the commands: their parsing, their rejection, and the credentials in them."""

import shlex
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.pairs import assert_contains_pairs, make_source
from udcsit_builder import build, publish
from udcsit_builder.storage.repair import format_rebuild_command
from udcsit_datasets import load_dataset
from udcsit_datasets.io.revisions import open_revision
from udcsit_datasets.io.urls import redact_url, split_url_tag

SECRET = "s3cr3t"


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def served_directory(tmp_path_factory):
    """A directory with the dataset `built`, and with the lab storage `lab`, which has it as v1."""
    directory = tmp_path_factory.mktemp("served")
    make_source(directory / "source", [1, 2])
    publish(build(directory / "source", directory / "built", align="none").output, directory / "lab", tag="v1")
    return directory


@pytest.fixture(scope="module")
def signed_url(served_directory):
    """The URL of `lab`, with a password and a signature."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=served_directory)) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield f"http://user:{SECRET}@127.0.0.1:{server.server_port}/lab@v1?signature={SECRET}"
        server.shutdown()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://user:pass@host/lab@v1?signature=a@b/c", "https://host/lab@v1"),
        ("https://token@host/lab", "https://host/lab"),
        ("https://user:p@ss@host:8000/lab", "https://host:8000/lab"),
        ("https://user:pass@host", "https://host"),
        ("https://user:p@ss@host", "https://host"),
        ("s3://key:se/cr?et@bucket/lab@v1", "s3://bucket/lab@v1"),
        ("http://host:8000/lab@v1", "http://host:8000/lab@v1"),
        ("http://[::1]:8000/lab@v1", "http://[::1]:8000/lab@v1"),
        ("s3://bucket@v1", "s3://bucket@v1"),
    ],
)
def test_redaction_removes_only_credentials(url, expected):
    assert redact_url(url) == expected


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://bucket@v1", ("s3://bucket", "v1")),
        ("https://user@host", ("https://user@host", None)),
        ("https://user@host/lab@v1?a=b@c", ("https://user@host/lab?a=b@c", "v1")),
    ],
)
def test_tag_is_split_from_url(url, expected):
    assert split_url_tag(url) == expected


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        (
            f"publish DATASET http://user:{SECRET}@127.0.0.1/lab --tag v1",
            "http://127.0.0.1/lab: an HTTP URL is read-only",
        ),
        ("publish DATASET s3://lab/a --tag v1 --public", "--public applies only to a Hub repo"),
        ("publish DATASET ./lab --tag v1 --public", "--public applies only to a Hub repo"),
        ("publish DATASET s3://lab/a@v1 --tag v1", "must not end in @v1"),
        (f"info s3://key:{SECRET}/x@lab/a", "s3://lab/a: a bucket's URL takes no credentials"),
        (f"build http://127.0.0.1/a?signature={SECRET}", "http://127.0.0.1/a: that is a URL"),
        ("simulate s3://lab/a", "s3://lab/a: that is a URL"),
        ("build DATASET -o s3://lab/a", "s3://lab/a: that is a URL, and --output must be a local path"),
        (f"evaluate DATASET --predictions http://127.0.0.1/a?{SECRET}", "--predictions must be a local path"),
    ],
)
def test_invalid_url_argument_is_rejected(served_directory, run_udcsit, tmp_path, command, expected_message):
    message, _ = run_udcsit(*command.replace("DATASET", str(served_directory / "built")).split())
    assert expected_message in message
    assert SECRET not in message
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    "command",
    ["report", "scenes -o scenes.csv", "compare -o compare.svg", "export", "verify", "figure --id 1 -o figure.svg"],
)
def test_command_reads_url_and_writes_no_credentials(signed_url, run_udcsit, tmp_path, command):
    exit_code, output = run_udcsit(*command.split(), signed_url)
    assert exit_code == 0
    assert SECRET not in output
    assert not any(SECRET.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_rebuild_command_for_url_applies_overrides(signed_url, run_udcsit, tmp_path):
    (tmp_path / "review.csv").write_text("Filename,Streak\n1,1\n2,0")
    command_line = format_rebuild_command(open_revision(signed_url), signed_url, "--overrides", "review.csv")
    for command in command_line.split(" && "):
        assert run_udcsit(*shlex.split(command)[1:])[0] == 0
    assert list(load_dataset(tmp_path / "udcsit-corrected", split="train")["streak"]) == [True, False]


def test_build_reads_file_url(run_udcsit, tmp_path):
    pairs = make_source(tmp_path / "source", [1])
    assert run_udcsit("build", (tmp_path / "source").as_uri(), "--align", "none")[0] == 0
    assert_contains_pairs(load_dataset(tmp_path / "udcsit"), pairs)
