"""`stage_directory` creates a directory atomically, and deletes the staging directories of killed processes."""

import multiprocessing
import os
import signal

import pytest

from udcsit_builder import export
from udcsit_datasets.io.files import stage_directory


def stage_file_and_crash(path):
    """Write a file to the staging directory of `path`, then kill this process with SIGKILL."""
    with stage_directory(path) as staging_directory:
        (staging_directory / "1.npy").write_bytes(b"partial")
        os.kill(os.getpid(), signal.SIGKILL)


def test_export_deletes_the_staging_directory_of_a_killed_process(small_dataset, tmp_path):
    process = multiprocessing.get_context("fork").Process(target=stage_file_and_crash, args=[tmp_path / "killed"])
    process.start()
    process.join()
    assert list(tmp_path.rglob("1.npy"))
    export(small_dataset.directory, tmp_path / "out", split="test")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_staging_directory_in_use_is_not_deleted(tmp_path):
    with stage_directory(tmp_path / "first") as staging_directory:
        (staging_directory / "a").write_text("kept")
        with stage_directory(tmp_path / "second"):
            pass
    assert (tmp_path / "first/a").read_text() == "kept"


def test_exception_removes_the_staging_directory(tmp_path):
    with pytest.raises(KeyboardInterrupt), stage_directory(tmp_path / "out"):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
