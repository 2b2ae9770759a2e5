"""Opening a dataset by any form of its path, as a stream, and during a concurrent build."""

import shutil
import threading

import pytest

from support.pairs import make_source, write_lines
from udcsit_builder import build, export, publish, read_frame, simulate
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.format.manifest import Manifest


@pytest.mark.parametrize("name", ["run[1]/data", "a*b?", "a::b", "v@1"])
def test_stream_reads_a_directory_with_special_characters(small_dataset, tmp_path, name):
    directory = shutil.copytree(small_dataset.directory, tmp_path / name)
    assert [row["id"] for row in load_dataset(directory, split="test", streaming=True)] == ["47", "48"]


def test_stream_rejects_a_corrupt_row(small_dataset, tmp_path):
    directory = shutil.copytree(small_dataset.directory, tmp_path / "udcsit")
    (shard,) = directory.glob("test/*.arrow")
    content = bytearray(shard.read_bytes())
    gt, _ = small_dataset.pairs["48"]
    gt_offset = content.index(gt.tobytes())
    content[gt_offset + 100] ^= 1
    shard.write_bytes(content)
    with pytest.raises(UdcsitError, match=f"{shard.name}: corrupt shard: the pixels of pair 48"):
        list(load_dataset(directory, split="test", streaming=True))


@pytest.fixture
def tagged_repository(small_dataset, tmp_path, monkeypatch):
    """The repository `lab` in the working and home directory. Tag v1 has all splits, and v2 only the test split."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    publish(small_dataset.directory, "./lab", tag="v1")
    subset_directory = build(small_dataset.directory, "subset", split="test").output
    publish(subset_directory, "./lab", tag="v2")


@pytest.mark.parametrize("tagged_path", ["./lab@v1", "lab@v1", "~/lab@v1"])
def test_load_dataset_accepts_a_tag_in_the_path(tagged_repository, tagged_path):
    assert len(load_dataset(tagged_path, split="train")) == 40


def test_conflicting_tag_and_revision_are_rejected(tagged_repository):
    with pytest.raises(UdcsitError, match="'v1', but revision='v2'"):
        load_dataset("./lab@v1", revision="v2")


def test_tilde_is_expanded_in_every_path_argument(small_dataset, tmp_path, monkeypatch):
    home = tmp_path / "home"
    shutil.copytree(small_dataset.directory, home / "source")
    write_lines(home / "labels.csv", "id,streak", "47,yes")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    build("~/source", "~/built", split="test", annotations="~/labels.csv")
    export("~/built", "~/exported")
    simulate("~/built", "~/twin")
    assert read_frame("~/exported/test/GT/47.npy").pixels.shape == (4, 96, 80)
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    assert collect_streak_labels(load_dataset("~/twin")) == {True}


def relabel_dataset(directory, streak):
    annotations = write_lines(directory.parent / f"streak-{streak}.csv", "id,streak", f"1,{streak}", f"2,{streak}")
    build(directory, directory, annotations=annotations)


@pytest.fixture
def labeled_directory(tmp_path):
    """A dataset of two splits with one pair each, both labelled streak=no."""
    make_source(tmp_path / "source/train", [1])
    make_source(tmp_path / "source/test", [2])
    directory = build(tmp_path / "source", tmp_path / "built", align="none").output
    relabel_dataset(directory, "no")
    return directory


def collect_streak_labels(splits):
    return {bool(row["streak"]) for split in splits.values() for row in split}


@pytest.mark.parametrize("streaming", [False, True])
def test_load_retries_if_a_build_commits_after_the_manifest_is_read(labeled_directory, monkeypatch, streaming):
    read_manifest = Manifest.from_directory

    def read_manifest_and_relabel(directory):
        monkeypatch.undo()
        manifest = read_manifest(directory)
        relabel_dataset(labeled_directory, "yes")
        return manifest

    monkeypatch.setattr(Manifest, "from_directory", read_manifest_and_relabel)
    assert collect_streak_labels(load_dataset(labeled_directory, streaming=streaming)) == {True}


def test_loading_during_builds_never_mixes_revisions(labeled_directory):
    def toggle_streak_labels():
        for streak in ("yes", "no") * 3:
            relabel_dataset(labeled_directory, streak)

    build_thread = threading.Thread(target=toggle_streak_labels)
    build_thread.start()
    observed_label_sets = set()
    while build_thread.is_alive():
        observed_label_sets.add(frozenset(collect_streak_labels(load_dataset(labeled_directory))))
    assert observed_label_sets == {frozenset([False]), frozenset([True])}
