"""A rebuild writes only the changed shards, survives failures, and gives the same bytes as a clean build."""

import gc
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.crashes import run_failing_build
from support.pairs import (
    assert_contains_pairs,
    make_annotation_row,
    make_download,
    make_pair,
    make_source,
    read_directory,
    write_annotation_file,
)
from udcsit_builder import build
from udcsit_builder.pipeline import execution
from udcsit_builder.storage.workspace import Workspace
from udcsit_builder.storage.writer import group_ids_into_shards
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_loaders import patch_loader

PAIR_IDS = st.integers(0, 300).map(str) | st.text("ab_0123é", min_size=1, max_size=6)


@pytest.fixture
def source_and_output(small_dataset, tmp_path):
    """A writable copy of the source of `small_dataset`, and the dataset that is built from it."""
    source = shutil.copytree(small_dataset.source, tmp_path / "source")
    return source, build(source, tmp_path / "out", align="none").output


@pytest.fixture
def dataset_copy(small_dataset, tmp_path):
    """A writable copy of the directory of `small_dataset`, without its build cache."""
    return shutil.copytree(small_dataset.directory, tmp_path / "out", ignore=shutil.ignore_patterns(".udcsit"))


def list_shard_versions(directory):
    """Return the set of (file name, mtime) of the shards in `directory`."""
    return {(path.name, path.stat().st_mtime_ns) for path in directory.glob("*/pairs-*.arrow")}


@given(st.sets(PAIR_IDS, max_size=80), PAIR_IDS)
def test_adding_an_id_changes_at_most_one_existing_shard(pair_ids, added_id):
    old_shards = set(map(tuple, group_ids_into_shards(pair_ids - {added_id}, 8)))
    new_shards = set(map(tuple, group_ids_into_shards(pair_ids | {added_id}, 8)))
    assert sorted(pair_id for shard in new_shards for pair_id in shard) == sorted(pair_ids | {added_id})
    assert max(map(len, new_shards)) <= 8
    assert len(old_shards - new_shards) <= 1
    assert sum(map(len, new_shards - old_shards)) <= 9


def test_shards_are_in_natural_id_order():
    shards = group_ids_into_shards(["10", "9", "b2", "b10", "300", "1"], 2)
    assert shards == [["1"], ["9", "10"], ["300"], ["b2", "b10"]]


def test_changing_one_pair_rewrites_one_shard_and_equals_a_clean_build(source_and_output, tmp_path):
    source, output = source_and_output

    def assert_incremental_build(step_name, expected_shard_count, replace=False):
        old_shards = list_shard_versions(output)
        summary = build(source, output, replace=replace)
        assert summary.shards_written == expected_shard_count
        assert len(list_shard_versions(output) - old_shards) == expected_shard_count
        clean_output = build(source, tmp_path / step_name, align="none").output
        assert read_directory(output) == read_directory(clean_output)

    assert_incremental_build("unchanged", 0)

    relabelled_row = [1, *make_annotation_row(4)[1:]]
    write_annotation_file(source / "labels.csv", [relabelled_row, *map(make_annotation_row, range(2, 49))])
    assert_incremental_build("relabelled", 1)

    make_source(source, [60])
    assert_incremental_build("added", 1)

    make_source(source, {"5": make_pair(99)})
    assert_incremental_build("replaced", 1, replace=True)

    for role in ("GT", "input"):
        (source / role / "17.npy").unlink()
    assert_incremental_build("removed", 1, replace=True)


def test_build_from_a_dataset_gives_the_same_bytes(small_dataset, tmp_path):
    output = build(small_dataset.directory, tmp_path / "out").output
    assert read_directory(output) == read_directory(small_dataset.directory)


def test_relabelling_in_place_rewrites_one_shard(dataset_copy, tmp_path):
    annotation_file = write_annotation_file(tmp_path / "fix.csv", [[2, *make_annotation_row(4)[1:]]])
    assert build(dataset_copy, dataset_copy, annotations=annotation_file).shards_written == 1
    assert list(load_dataset(dataset_copy)["train"]["streak"][:4]) == [False, True, False, True]


def test_adding_a_pair_in_place_rewrites_one_shard_once(small_dataset, dataset_copy, tmp_path):
    added_pairs = make_source(tmp_path / "more", [50])
    sources = [dataset_copy, tmp_path / "more"]
    assert build(sources, dataset_copy, align="none").shards_written == 1
    assert build(sources, dataset_copy, align="none").shards_written == 0
    assert_contains_pairs(load_dataset(dataset_copy), small_dataset.pairs | added_pairs)


def test_adding_a_conflicting_id_in_place_is_rejected(dataset_copy, tmp_path):
    make_source(tmp_path / "conflict", {"3": make_pair(77)})
    with pytest.raises(UdcsitError, match=r"replace the pixels of 1 pair \(train/3\)"):
        build([dataset_copy, tmp_path / "conflict"], dataset_copy, align="none")


def test_corrupt_shard_is_rebuilt_and_never_copied(small_dataset, source_and_output, tmp_path):
    source, output = source_and_output
    time.sleep(0.02)  # The write below must change the shard's mtime.
    with next(output.glob("test/*.arrow")).open("r+b") as shard_file:
        shard_file.seek(-999, os.SEEK_END)
        shard_file.write(b"rot")
    with pytest.raises(UdcsitError, match="corrupt shard"):
        build(output, tmp_path / "copy")

    build(source, output, align="none")
    assert read_directory(output) == read_directory(small_dataset.directory)


@pytest.mark.parametrize(("failure_mode", "sample_count"), [("kill", 40), ("interrupt", 4), ("disk", 6)])
def test_failure_at_any_step_leaves_a_complete_revision_and_the_build_resumes(tmp_path, failure_mode, sample_count):
    old_pairs = make_source(tmp_path / "old", [1, 2, 41], make_annotation=make_annotation_row)
    build(tmp_path / "old", tmp_path / "previous", align="none")
    slice_paths, new_pairs = make_download(tmp_path / "download", (3, 4, 5, 42, 43), slice_count=2)
    expected_files = read_directory(build(slice_paths, tmp_path / "clean", align="none").output)
    context = multiprocessing.get_context("forkserver")
    options = {"align": "none", "replace": True}
    last_step = context.Value("i")

    def run_build_process(failing_step):
        """Build over a copy of `previous`, failing at `failing_step`, and return the copy and the exit code."""
        output = shutil.copytree(tmp_path / "previous", tmp_path / f"at{failing_step}")
        arguments = (failing_step, failure_mode, last_step, slice_paths, output)
        process = context.Process(target=run_failing_build, args=arguments, kwargs=options)
        process.start()
        process.join(120)
        return output, process.exitcode

    # No step has the index -1, so this build only counts the steps.
    _, exit_code = run_build_process(-1)
    assert exit_code == 0

    for failing_step in random.Random(0).sample(range(last_step.value), sample_count):
        output, exit_code = run_build_process(failing_step)
        if failure_mode == "kill":
            assert exit_code == -signal.SIGKILL
        else:
            assert exit_code != 0
        for open_dataset in (load_dataset, datasets.load_dataset, datasets.load_from_disk):
            ds = open_dataset(str(output))
            assert_contains_pairs(ds, old_pairs if "1" in ds["train"]["id"] else new_pairs)
        # Close the shards, because a build does not delete one that is open.
        del ds
        gc.collect()
        build(slice_paths, output, **options)
        assert read_directory(output) == expected_files


def test_concurrent_build_is_rejected(source_and_output):
    source, output = source_and_output
    with Workspace(output).lock_directory(), pytest.raises(UdcsitError, match="another build"):
        build(source, output)


@pytest.mark.parametrize("open_dataset", [load_dataset, datasets.load_from_disk])
def test_rebuild_keeps_a_shard_until_its_loader_is_deleted(tmp_path, open_dataset):
    source = tmp_path / "source"
    make_source(source, [1, 2])
    output = build(source, tmp_path / "out", align="none").output
    loader = patch_loader(open_dataset(output)["train"], size=32, num_workers=1, multiprocessing_context="spawn")
    expected_lq = next(iter(patch_loader(open_dataset(output)["train"], size=32)))["lq"]
    for seed in (8, 9):
        make_source(source, {"1": make_pair(seed)})
        build(source, output, align="none", replace=True)
    assert next(iter(loader))["lq"].equal(expected_lq)
    assert len(list_shard_versions(output)) == 2

    del loader
    gc.collect()
    build(source, output, align="none")
    assert len(list_shard_versions(output)) == 1


def start_dask_worker(scheduler_address):
    command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler_address]
    options = ["--host", "127.0.0.1", "--nthreads", "1", "--no-nanny", "--no-dashboard"]
    return subprocess.Popen([*command, *options], stderr=subprocess.DEVNULL)


def wait_for_staged_shards(output, min_count, timeout):
    """Wait until `output` has `min_count` staged train shards or `timeout` seconds pass, and return their count."""
    deadline = time.monotonic() + timeout
    while True:
        shard_count = len(list(output.glob(".udcsit/staged/train/*.arrow")))
        if shard_count >= min_count or time.monotonic() >= deadline:
            return shard_count
        time.sleep(0.01)


def test_dask_build_gives_the_same_bytes_when_a_worker_is_killed(tmp_path):
    from distributed import Client, LocalCluster

    source = tmp_path / "source"
    output = tmp_path / "out"
    make_source(source, range(0, 400, 2), size=(64, 64))
    expected_files = read_directory(build(source, tmp_path / "clean", align="none").output)
    shard_count_at_kill = None

    def kill_during_build(worker):
        nonlocal shard_count_at_kill
        shard_count_at_kill = wait_for_staged_shards(output, min_count=3, timeout=120)
        worker.kill()

    with LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None, processes=True) as cluster:
        workers = [start_dask_worker(cluster.scheduler_address) for _ in range(2)]
        try:
            with Client(cluster.scheduler_address) as client:
                client.wait_for_workers(2, timeout=120)
            kill_thread = threading.Thread(target=kill_during_build, args=(workers[0],))
            kill_thread.start()
            summary = build(source, output, align="none", scheduler=cluster.scheduler_address)
            kill_thread.join()
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
    assert 0 < shard_count_at_kill < summary.shards_written
    assert read_directory(output) == expected_files


def test_multiprocess_build_gives_the_same_bytes_after_a_worker_died(small_dataset, tmp_path, monkeypatch):
    output = tmp_path / "out"
    monkeypatch.setattr(execution, "_MIN_SMALL_ROWS_FOR_PROCESSES", 1)
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_write_shard_on_worker", lambda work_item: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(UdcsitError, match="a worker died"):
            build(small_dataset.source, output, align="none", workers=2)

    build(small_dataset.source, output, align="none", workers=2)
    assert read_directory(output) == read_directory(small_dataset.directory)
