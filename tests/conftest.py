import atexit
import gc
import json
import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

# The developer's own settings, which only `vgg16_weights` uses. pytest-xdist's workers inherit this variable.
os.environ.setdefault(
    "UDCSIT_TESTS_HUB_VARIABLES",
    json.dumps({name: value for name, value in os.environ.items() if name.startswith("HF_") and name != "HF_TOKEN"}),
)
# Set before any Hugging Face import: no test may reach a host other than the mock Hub on loopback.
with socket.socket() as port_probe:
    port_probe.bind(("127.0.0.1", 0))
    HUB_PORT = port_probe.getsockname()[1]
HF_HOME = tempfile.mkdtemp(prefix="udcsit-tests-")
os.environ.update(
    HF_ENDPOINT=f"http://127.0.0.1:{HUB_PORT}",
    HF_HOME=HF_HOME,
    HF_TOKEN="hf_made_up_for_tests",
    HF_HUB_DISABLE_XET="0",
    HF_XET_XORB_COMPRESSION_POLICY="none",
    HF_XET_CLIENT_RETRY_MAX_ATTEMPTS="0",
    HF_XET_CLIENT_RETRY_BASE_DELAY="1ms",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_DISABLE_PROGRESS_BARS="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    OMP_NUM_THREADS="1",  # pytest runs one process on each core.
)
# S3 clients must use neither the developer's credentials nor a real endpoint. The `s3_options` fixture sets its own.
for variable_name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
    del os.environ[variable_name]
os.environ.update(
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=os.environ["HF_ENDPOINT"],
    FSSPEC_CONFIG_DIR=HF_HOME,
)

import datasets  # noqa: E402
import fsspec  # noqa: E402
import hypothesis  # noqa: E402
import pytest  # noqa: E402

from support import s3  # noqa: E402
from support.hub import MockHub  # noqa: E402
from support.pairs import SIZE, make_annotation_row, make_source  # noqa: E402
from trials import read_previews  # noqa: E402
from udcsit_builder import build, publish  # noqa: E402
from udcsit_builder.cli import main  # noqa: E402
from udcsit_builder.commands.demo import build_demo  # noqa: E402
from udcsit_datasets import load_dataset  # noqa: E402

datasets.config.USE_PARQUET_EXPORT = False
# Otherwise every forkserver process spends seconds importing these modules.
multiprocessing.set_forkserver_preload(["datasets", "support.crashes", "udcsit_loaders"])
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


@dataclass(frozen=True)
class BuiltDataset:
    """A built dataset's directory, its source directory, and the source's (gt, lq) frames by id."""

    source: Path
    directory: Path
    pairs: dict


def pytest_collection_modifyitems(items):
    """Run the notebook's test first: it is the longest, and would otherwise still run when the other worker is idle."""
    items.sort(key=lambda item: "notebook" not in item.name)


def pytest_collection_finish():
    """Exclude the imported libraries' objects from garbage collection, which would scan them repeatedly."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()
    atexit.unregister(gc.freeze)  # The command line registers it.
    shutil.rmtree(HF_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def samples_directory():
    if "UDCSIT_SAMPLES" not in os.environ:
        pytest.skip("UDCSIT_SAMPLES does not name a directory of real sample files")
    return Path(os.environ["UDCSIT_SAMPLES"])


@pytest.fixture(scope="session")
def previews(samples_directory):
    """The (id, gt, lq) of each real preview of the validation split."""
    return list(read_previews(samples_directory / "previews" / "validation"))


@pytest.fixture(scope="session")
def real_split(samples_directory, previews, tmp_path_factory):
    """The real previews, built without alignment and with the real labels."""
    directory = tmp_path_factory.mktemp("real")
    make_source(directory / "source", {pair_id: (gt, lq) for pair_id, gt, lq in previews})
    annotation_file = samples_directory / "annotation_udc_sit.csv"
    build(directory / "source", directory / "built", annotations=annotation_file, align="none")
    return load_dataset(directory / "built", split="validation")


@pytest.fixture(scope="session")
def vgg16_weights():
    """The path of the real VGG-16 weights, which the package then finds in the tests' cache without a request.

    They come from the developer's own cache, into which a subprocess downloads them from the Hub once.
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= json.loads(os.environ["UDCSIT_TESTS_HUB_VARIABLES"])
    code = "from udcsit_datasets.scoring.vgg_weights import fetch_vgg16_weights; print(fetch_vgg16_weights())"
    process = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    if "the download failed" in process.stderr:
        pytest.skip(process.stderr.splitlines()[-1])
    assert process.returncode == 0, process.stderr
    path = Path(process.stdout.strip())
    link = Path(HF_HOME, "hub", *path.parts[-4:])  # <repo>/snapshots/<commit>/<filename>
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.exists():
        link.symlink_to(path)
    return path


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    """A built dataset that tests must not modify: ids 1–40 in train, 41–46 in validation, and 47–48 in test."""
    directory = tmp_path_factory.mktemp("small")
    pairs = make_source(directory / "source", range(1, 49), size=SIZE, make_annotation=make_annotation_row)
    build(directory / "source", directory / "udcsit", align="none")
    return BuiltDataset(source=directory / "source", directory=directory / "udcsit", pairs=pairs)


@pytest.fixture(scope="session")
def train_split(small_dataset):
    return load_dataset(small_dataset.directory, split="train")


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    return build_demo(tmp_path_factory.mktemp("demo") / "udcsit-demo").output


@pytest.fixture(scope="session", autouse=True)
def s3_server(request, tmp_path_factory):
    """A SeaweedFS server, or None if it is not installed or no selected test needs it.

    It delays all writes for its first 15 seconds, so it starts with the session, while other tests run.
    """
    executable = shutil.which("weed")
    is_needed = any("s3_options" in item.fixturenames for item in request.session.items)
    if executable and is_needed:
        with s3.run_s3_server(executable, tmp_path_factory.mktemp("s3")) as server:
            yield server
    else:
        yield None


@pytest.fixture(scope="session")
def s3_options(s3_server):
    """The `storage_options` of the S3 server, which has one bucket."""
    if s3_server is None:
        pytest.skip("SeaweedFS's `weed` is not on PATH; install the conda-forge package seaweedfs")
    s3_server.wait_until_listening()
    options = {"endpoint_url": f"http://127.0.0.1:{s3_server.port}", "key": s3.ACCESS_KEY, "secret": s3.SECRET_KEY}
    fsspec.filesystem("s3", **options).mkdir(s3.BUCKET_NAME)
    return options


@pytest.fixture
def bucket_url(s3_options, monkeypatch):
    """An unused URL in the server's bucket. The environment has the server's endpoint and credentials."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_options["endpoint_url"])
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_options["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_options["secret"])
    return f"s3://{s3.BUCKET_NAME}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def published_bucket_url(small_dataset, s3_options):
    """A URL that has `small_dataset` as v1, which tests must not modify."""
    url = f"s3://{s3.BUCKET_NAME}/published"
    publish(small_dataset.directory, url, tag="v1", storage_options=s3_options)
    return url


@pytest.fixture
def run_udcsit(monkeypatch, capsys, tmp_path):
    """A function that runs `udcsit` in `tmp_path` and returns (exit status or error message, stdout)."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["udcsit", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return run_command


@pytest.fixture
def hub(monkeypatch):
    """The mock Hub, serving at HF_ENDPOINT. `time.sleep` is capped at 10 ms, so that retries are fast."""
    original_sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: original_sleep(min(seconds, 0.01)))
    with MockHub() as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown_event.set()
        server.shutdown()
