"""Publishing to lab storage, and the behaviour that lab storage shares with the Hub."""

import multiprocessing
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import pytest

from support.crashes import publish_as_user, run_failing_publish
from support.pairs import assert_contains_pairs, read_directory
from udcsit_builder import build, publish
from udcsit_builder.commands.diff import diff_revisions
from udcsit_datasets import DatasetNotFoundError, UdcsitError, load_dataset

GROUP_ID = 61000
FIRST_USER_ID = 61001
SECOND_USER_ID = 61002


@pytest.fixture(params=["hub", "directory"])
def target(request, tmp_path, repo_id):
    if request.param == "directory":
        return str(tmp_path / "lab")
    request.getfixturevalue("hub")
    return repo_id


@pytest.fixture(scope="module")
def shared_lab_directory(small_dataset, tmp_path_factory):
    """Lab storage with `small_dataset` as v1, for tests that only read it."""
    directory = tmp_path_factory.mktemp("published") / "lab"
    publish(small_dataset.directory, directory, tag="v1")
    return directory


def flip_bit(shard):
    """Corrupt one bit near the end of `shard`, which may be read-only."""
    shard.chmod(shard.stat().st_mode | 0o200)
    with shard.open("r+b") as file:
        file.seek(-999, os.SEEK_END)
        byte = file.read(1)
        file.seek(-999, os.SEEK_END)
        file.write(bytes([byte[0] ^ 1]))


def run_subprocess(function, *arguments, **options):
    """Call `function` in a new process, and return the exit code."""
    process = multiprocessing.get_context("forkserver").Process(target=function, args=arguments, kwargs=options)
    process.start()
    process.join(120)
    return process.exitcode


def test_revisions_are_immutable_and_share_shards(small_dataset, revised_dataset, target):
    dry_run_result = publish(small_dataset.directory, target, tag="v1", dry_run=True)
    with pytest.raises(DatasetNotFoundError):
        load_dataset(target)

    result = publish(small_dataset.directory, target, tag="v1")
    total_shard_bytes = sum(path.stat().st_size for path in small_dataset.directory.glob("*/*.arrow"))
    assert result.bytes_sent == total_shard_bytes
    assert dry_run_result.bytes_sent == total_shard_bytes
    assert publish(small_dataset.directory, target, tag="v1").status == "unchanged"
    with pytest.raises(UdcsitError, match="tags never move"):
        publish(revised_dataset.directory, target, tag="v1")

    # One shard each of pixels, annotations and previews differs.
    assert publish(revised_dataset.directory, target, tag="v2").shards_sent == 3
    assert_contains_pairs(load_dataset(target, revision="v1"), small_dataset.pairs)
    assert_contains_pairs(load_dataset(target), revised_dataset.pairs)
    with pytest.raises(DatasetNotFoundError, match="no revision 'v3'"):
        load_dataset(target, revision="v3")
    assert vars(diff_revisions(f"{target}@v1", f"{target}@v2")) == {
        "added": [{"id": "0", "split": "train"}],
        "removed": [{"id": "2", "split": "train"}],
        "relabelled": [{"id": "1", "split": "train", "changes": {"environment": ["indoor", "outdoor"]}}],
        "changed_pixels": [{"id": "3", "split": "train"}],
        "changed_maps": [],
    }


def test_concurrent_publishes_both_succeed(small_dataset, revised_dataset, target):
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(publish, small_dataset.directory, target, tag="a"),
            executor.submit(publish, revised_dataset.directory, target, tag="b"),
        ]
    for future in futures:
        future.result()
    assert_contains_pairs(load_dataset(target, revision="a"), small_dataset.pairs)
    assert_contains_pairs(load_dataset(target, revision="b"), revised_dataset.pairs)


def test_publish_rejects_corrupt_dataset(small_dataset, tmp_path):
    copy_directory = shutil.copytree(small_dataset.directory, tmp_path / "copy")
    shard = next(copy_directory.glob("test/*.arrow"))
    content = shard.read_bytes()
    shard.write_bytes(content[:-99] + b"x" + content[-98:])
    with pytest.raises(UdcsitError, match=shard.name):
        publish(copy_directory, tmp_path / "lab", tag="v1")
    assert not (tmp_path / "lab").exists()


@pytest.mark.parametrize(("failure_step", "max_shards_sent"), [(1, 10), (12, 9), (35, 9), (60, 9)])
def test_killed_publish_creates_no_revision_and_resumes(small_dataset, tmp_path, failure_step, max_shards_sent):
    lab_directory = tmp_path / "lab"
    run_subprocess(run_failing_publish, failure_step, small_dataset.directory, lab_directory, tag="v1")
    with pytest.raises(DatasetNotFoundError):
        load_dataset(lab_directory, revision="v1")
    assert publish(small_dataset.directory, lab_directory, tag="v1").shards_sent <= max_shards_sent
    assert_contains_pairs(datasets.load_from_disk(lab_directory / "revisions" / "v1"), small_dataset.pairs)


def test_build_rejects_published_revision_as_output(small_dataset, shared_lab_directory):
    with pytest.raises(UdcsitError, match="never change"):
        build(small_dataset.source, shared_lab_directory / "revisions" / "v1")


def test_build_from_published_revision_gives_same_files(small_dataset, shared_lab_directory, tmp_path):
    output_directory = build(f"{shared_lab_directory}@v1", tmp_path / "rebuilt").output
    assert read_directory(output_directory) == read_directory(small_dataset.directory)


@pytest.mark.parametrize("tag", ["v1", "v2"])
def test_publish_repairs_corrupt_stored_shard(small_dataset, tmp_path, run_udcsit, tag):
    publish(small_dataset.directory, tmp_path / "lab", tag="v1")
    flip_bit(next(tmp_path.glob("lab/revisions/v1/test/*.arrow")))
    assert f"udcsit publish DATASET {tmp_path}/lab --tag v1" in run_udcsit("verify", "lab@v1")[1]
    assert publish(small_dataset.directory, tmp_path / "lab", tag=tag).remarks == ["Repaired corrupt shards of v1"]
    for revision in ("v1", tag):
        assert_contains_pairs(load_dataset(tmp_path / "lab", revision=revision), small_dataset.pairs)


@pytest.mark.parametrize("command", ["export", "simulate", "evaluate --split test", "audit", "compare", "build -o b"])
def test_command_verifies_frames_that_it_reads(small_dataset, tmp_path, run_udcsit, command):
    copy_directory = shutil.copytree(small_dataset.directory, tmp_path / "udcsit")
    shard = next(copy_directory.glob("test/*.arrow"))
    flip_bit(shard)
    command_name, *options = command.split()
    message, _ = run_udcsit(command_name, "udcsit", *options)
    assert f"{shard}: corrupt shard: the pixels of pair 48" in message


def test_dataset_transforms_write_cache_outside_revision(shared_lab_directory):
    expected_paths = set(shared_lab_directory.parent.rglob("*"))
    ds = load_dataset(shared_lab_directory, split="validation")
    transformed = ds.shuffle(0).filter(lambda streak: not streak, input_columns="streak").map(lambda row: {"n": 1})
    assert sorted(transformed["id"]) == ["41", "42", "43", "45", "46"]
    assert set(shared_lab_directory.parent.rglob("*")) == expected_paths
    assert Path(transformed.cache_files[0]["filename"]).is_relative_to(datasets.config.HF_DATASETS_CACHE)


@pytest.mark.skipif(os.geteuid() != 0, reason="switching between two user ids requires root")
@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o2775), (0o022, 0o775), (0o077, 0o770)])
def test_two_users_publish_to_group_writable_directory(small_dataset, revised_dataset, umask, mode):
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = Path(temporary_directory)
        lab_directory = root / "lab"
        os.chown(root, 0, GROUP_ID)
        small_copy = shutil.copytree(small_dataset.directory, root / "small")
        revised_copy = shutil.copytree(revised_dataset.directory, root / "revised")
        root.chmod(mode)

        def assert_user_can_publish(user_id, dataset_directory, tag):
            exit_code = run_subprocess(publish_as_user, user_id, GROUP_ID, umask, dataset_directory, lab_directory, tag)
            assert exit_code == 0

        assert_user_can_publish(FIRST_USER_ID, small_copy, "v1")
        assert_user_can_publish(SECOND_USER_ID, revised_copy, "v2")
        assert_user_can_publish(FIRST_USER_ID, revised_copy, "v3")
        flip_bit(next(lab_directory.glob("revisions/v1/test/*.arrow")))
        assert_user_can_publish(SECOND_USER_ID, small_copy, "v4")

        for open_dataset in (load_dataset, datasets.load_from_disk, datasets.load_dataset):
            assert_contains_pairs(open_dataset(str(lab_directory / "revisions/v2")), revised_dataset.pairs)
        forbidden_permissions = 0o007 & ~mode
        assert not any(path.stat().st_mode & forbidden_permissions for path in root.glob("lab/**/*"))


def test_dry_run_does_not_report_tag_with_missing_shard_as_unchanged(small_dataset, tmp_path):
    publish(small_dataset.directory, tmp_path / "lab", tag="v1")
    next(tmp_path.glob("lab/revisions/v1/test/*.arrow")).unlink()
    assert publish(small_dataset.directory, tmp_path / "lab", tag="v1", dry_run=True).status == "planned"
