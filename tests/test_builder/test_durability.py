"""A built dataset survives power loss, corruption, and file systems without locks, symlinks or write permission."""

import errno
import fcntl
import json
import os
import shlex
import shutil
from pathlib import Path

import datasets
import pytest

from support.pairs import (
    make_annotation_row,
    make_download,
    make_source,
    read_directory,
    read_stored_columns,
    write_lines,
)
from udcsit_builder import build, export, publish, simulate
from udcsit_builder.storage.workspace import Workspace
from udcsit_datasets import UdcsitError
from udcsit_datasets.format.manifest import Manifest


@pytest.fixture
def dataset_directory(tmp_path, monkeypatch):
    """A dataset at the default output path. The working directory is `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    make_source(tmp_path / "source", [1, 2, 41], make_annotation=make_annotation_row)
    return build("source", align="none").output


@pytest.fixture(scope="module")
def shared_dataset_directory(tmp_path_factory):
    """The same dataset, for tests that only read it."""
    directory = tmp_path_factory.mktemp("shared")
    make_source(directory / "source", [1, 2, 41], make_annotation=make_annotation_row)
    return build(directory / "source", directory / "udcsit", align="none").output


@pytest.fixture
def annotation_file(tmp_path):
    return write_lines(tmp_path / "fix.csv", "id,streak", "1,1", "41,1")


def corrupt_file(path):
    """Overwrite three bytes and preserve the size and timestamps, as a disk error does."""
    original_stat = path.stat()
    with path.open("r+b") as file:
        file.seek(-99, os.SEEK_END)
        file.write(b"bad")
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def parse_repair_arguments(verify_output):
    """Return the arguments of the repair command in the output of `udcsit verify --json`."""
    return shlex.split(json.loads(verify_output)["mend"])[1:]


def test_first_build_fsyncs_every_file_and_directory(tmp_path, monkeypatch):
    synced_inodes = set()
    original_fsync = os.fsync

    def record_fsync(descriptor):
        synced_inodes.add(os.fstat(descriptor).st_ino)
        original_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record_fsync)
    make_source(tmp_path / "source", [1, 41], make_annotation=make_annotation_row)
    output_directory = build(tmp_path / "source", tmp_path / "out", align="none").output
    dataset_paths = [path for path in output_directory.rglob("*") if ".udcsit" not in path.parts]
    paths = [tmp_path, output_directory, *dataset_paths]
    assert [path for path in paths if path.stat().st_ino not in synced_inodes] == []
    assert [path for path in paths if path.is_symlink()] == []


@pytest.mark.parametrize("corrupt_or_delete", [corrupt_file, Path.unlink])
@pytest.mark.parametrize("pattern", ["train/*.arrow", "preview/*", "annotations/*", "[tap]*/*.arrow"])
def test_command_suggested_by_verify_repairs_dataset(
    dataset_directory, annotation_file, run_udcsit, tmp_path, monkeypatch, corrupt_or_delete, pattern
):
    make_download(tmp_path / "the download", (3, 42))
    build([dataset_directory, "the download"])
    build(dataset_directory, annotations=annotation_file)
    expected_files = read_directory(dataset_directory)
    for path in dataset_directory.glob(pattern):
        corrupt_or_delete(path)
    if corrupt_or_delete is corrupt_file:
        # Record the shards as verified, so that a build cannot detect the corruption.
        shards = Manifest.from_directory(dataset_directory).iterate_shards()
        Workspace(dataset_directory).record_verified_shards(shards)
    monkeypatch.chdir(dataset_directory.parent.parent)

    exit_code, output = run_udcsit("verify", dataset_directory, "--json")
    assert exit_code == 1
    assert run_udcsit(*parse_repair_arguments(output))[0] == 0
    assert run_udcsit("verify", dataset_directory)[0] == 0
    assert read_directory(dataset_directory) == expected_files


def test_command_suggested_by_verify_repairs_twin(shared_dataset_directory, run_udcsit):
    twin_directory = simulate(shared_dataset_directory, seed=3, clarity=0.5).output
    expected_files = read_directory(twin_directory)
    corrupt_file(next(twin_directory.glob("train/*.arrow")))
    _, output = run_udcsit("verify", twin_directory, "--json")
    run_udcsit(*parse_repair_arguments(output))
    assert read_directory(twin_directory) == expected_files


def test_repair_without_source_requires_copy_of_dataset(dataset_directory):
    expected_files = read_directory(dataset_directory)
    publish(dataset_directory, "./lab", tag="v1")
    shutil.rmtree("source")
    corrupt_file(next(dataset_directory.glob("train/*.arrow")))
    with pytest.raises(UdcsitError, match=r"train/1, train/2: in a corrupt shard.*a copy of the dataset, as SOURCE"):
        build(dataset_directory)
    assert read_directory(build([dataset_directory, "lab@v1"]).output) == expected_files


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK])
def test_locking_works_without_flock(dataset_directory, annotation_file, monkeypatch, error_number):
    def raise_os_error(*_):
        raise OSError(error_number, os.strerror(error_number))

    monkeypatch.setattr(fcntl, "flock", raise_os_error)
    build(dataset_directory, annotations=annotation_file)
    publish(dataset_directory, "./lab", tag="v1")
    assert read_stored_columns("lab", "streak")["train/1"]
    assert len(list(dataset_directory.glob("train/*.arrow"))) == 1
    with Workspace(dataset_directory).lock_directory(), pytest.raises(UdcsitError, match="another build"):
        build(dataset_directory)


def test_rebuild_works_without_symlinks(dataset_directory, annotation_file, monkeypatch):
    def raise_permission_error(*_, **__):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "symlink", raise_permission_error)
    build(dataset_directory, annotations=annotation_file)
    assert [split["streak"][0] for split in datasets.load_from_disk(dataset_directory).values()] == [True, True]


def test_rebuild_works_on_copied_revision_with_read_only_shards(dataset_directory, annotation_file, monkeypatch):
    publish(dataset_directory, "./lab", tag="v1")
    copy_directory = shutil.copytree("lab/revisions/v1", "copy")
    original_open = Path.open

    def is_writable(path):
        return bool(Path(path).stat().st_mode & 0o200)

    def open_without_root_privileges(path, mode="r", *arguments, **options):
        if "+" in mode and not is_writable(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return original_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_without_root_privileges)
    monkeypatch.setattr(os, "access", lambda path, _: is_writable(path))
    actual_files = read_directory(build(copy_directory, copy_directory, annotations=annotation_file).output)
    expected_files = read_directory(build(dataset_directory, annotations=annotation_file).output)
    assert actual_files == expected_files


def test_commands_reject_output_inside_published_revision(shared_dataset_directory, run_udcsit, tmp_path):
    publish(shared_dataset_directory, "./lab", tag="v1")
    (tmp_path / "latest").symlink_to("lab/revisions/v1")
    expected_paths = sorted((tmp_path / "lab").rglob("*"))
    for output_directory in ("lab/revisions/v1", "lab/revisions/v1/train/new", "lab/revisions/v2", "latest"):
        for command in (build, simulate, export):
            with pytest.raises(UdcsitError, match="published revisions never change"):
                command(shared_dataset_directory, output_directory)
        message, _ = run_udcsit("report", shared_dataset_directory, "-o", f"{output_directory}/report.html")
        assert "never change" in message
    assert sorted((tmp_path / "lab").rglob("*")) == expected_paths
