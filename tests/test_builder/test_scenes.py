"""Scene detection, the `scene` column, and splits that share no scene."""

import contextlib
import csv
import io
import json
import shutil
import sys
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.downloads import make_feng_s
from support.pairs import generate_scene, make_annotation_row, make_source, read_stored_columns, save_frame, write_lines
from udcsit_builder import build, export, simulate
from udcsit_builder.analysis.resplit import assign_stratified_splits
from udcsit_builder.cli import main
from udcsit_builder.commands.diff import diff_revisions
from udcsit_builder.commands.scenes import find_scenes
from udcsit_datasets import comparison_splits, load_dataset
from udcsit_datasets.io.revisions import locate_revision
from udcsit_loaders import evaluate

REAL_SAME_SCENE_IDS = {(1248, 1249), (1374, 1375), (1329, 1330), (1485, 1486), (1240, 1242), (1448, 1450), (1193, 1195)}
SCENE_SEED_BY_ID = {1: 1, 2: 1, 41: 1, 3: 2, 47: 2, 42: 3, 48: 3, 4: 4, 5: 5, 6: 6, 7: 7, 8: 8, 43: 9}


def make_view(scene_seed, pair_id):
    """Return the (gt, lq) of a crop of a generated scene. `pair_id` sets the crop's offset and the input's bias."""
    scene = generate_scene(scene_seed, (260, 330))
    top = 5 * (pair_id % 3)
    left = 30 * (pair_id % 4)
    gt = np.rint(scene[:, top : top + 240, left : left + 220]).astype(np.uint16)
    return gt, gt // 2 + np.uint16(10 * pair_id)


def group_ids_by_scene(pair_ids, scenes):
    """Return the sorted integer ids of each scene that has more than one pair."""
    ids_by_scene = defaultdict(list)
    for pair_id, scene in zip(pair_ids, scenes, strict=True):
        ids_by_scene[scene].append(int(pair_id))
    return {tuple(sorted(ids)) for ids in ids_by_scene.values() if len(ids) > 1}


def run_command(*arguments):
    """Run a command, assert that it succeeds and return its stdout. Module fixtures cannot use `run_udcsit`."""
    with pytest.MonkeyPatch.context() as monkeypatch, contextlib.redirect_stdout(io.StringIO()) as stdout:
        monkeypatch.setattr(sys, "argv", ["udcsit", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
    assert exit_info.value.code == 0
    return stdout.getvalue()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("views")
    pairs = {str(pair_id): make_view(seed, pair_id) for pair_id, seed in SCENE_SEED_BY_ID.items()}
    make_source(directory, pairs, make_annotation=make_annotation_row)
    return directory


@pytest.fixture(scope="module")
def scene_detection(source, tmp_path_factory):
    """The working directory and the stdout of `udcsit scenes`, after the build that it suggests has run."""
    directory = tmp_path_factory.mktemp("scenes")
    with contextlib.chdir(directory):
        build(source, align="none")
        stdout = run_command("scenes", "udcsit", "-o", "scenes.csv")
        suggested_command = stdout.splitlines()[-1]
        run_command(*suggested_command.split()[1:])
    return SimpleNamespace(directory=directory, stdout=stdout)


@pytest.fixture
def dataset_with_scenes(scene_detection, tmp_path, monkeypatch):
    """A working directory with copies of `scenes.csv` and of the dataset `udcsit`, whose `scene` column is filled."""
    shutil.copytree(scene_detection.directory, tmp_path, symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def test_find_scenes_groups_exactly_the_real_views_under_shuffled_ids(previews, tmp_path):
    shuffled = [previews[index] for index in np.random.default_rng(0).permutation(len(previews))]
    make_source(tmp_path / "source", {str(index): (gt, lq) for index, (_, gt, lq) in enumerate(shuffled)})
    directory = build(tmp_path / "source", tmp_path / "out", align="none").output
    result = find_scenes(locate_revision(directory))
    original_ids = [shuffled[int(pair_id)][0] for pair_id in result.ids]
    assert group_ids_by_scene(original_ids, result.scenes) == REAL_SAME_SCENE_IDS


def test_annotation_file_fills_the_scene_column(dataset_with_scenes):
    pair_ids, scenes = zip(*read_stored_columns("udcsit", "id", "scene").values(), strict=True)
    assert group_ids_by_scene(pair_ids, scenes) == {(1, 2, 41), (3, 47), (42, 48)}
    assert load_dataset("udcsit")["test"][0]["scene"] == "scene-3"


def test_scenes_command_info_and_card_report_the_split_overlap(dataset_with_scenes, scene_detection, run_udcsit):
    expected_lines = [
        "Scenes: 9, with 3 in more than one split.",
        "2 of the 3 validation pairs share a scene with another split, 1 of them with training.",
        "2 of the 2 test pairs share a scene with another split, 1 of them with training.",
    ]
    _, info_stdout = run_udcsit("info")
    for text in (scene_detection.stdout, info_stdout, Path("udcsit/README.md").read_text()):
        for line in expected_lines:
            assert line in text


def test_info_json_lists_scenes_in_several_splits(dataset_with_scenes, run_udcsit):
    _, stdout = run_udcsit("info", "--json")
    assert json.loads(stdout)["scenes"]["crossing"] == ["scene-1", "scene-3", "scene-42"]


def test_rebuild_from_the_source_keeps_scenes(dataset_with_scenes, source):
    expected_scenes = read_stored_columns("udcsit", "scene")
    assert build(source).shards_written == 0
    assert read_stored_columns("udcsit", "scene") == expected_scenes


def test_export_keeps_scenes(dataset_with_scenes):
    export("udcsit", "exported")
    build("exported", "rebuilt")
    assert read_stored_columns("rebuilt", "scene") == read_stored_columns("udcsit", "scene")
    assert not diff_revisions("udcsit", "rebuilt").relabelled


def test_save_to_disk_keeps_scenes(dataset_with_scenes):
    load_dataset("udcsit").save_to_disk("saved")
    build("saved", "rebuilt")
    assert read_stored_columns("rebuilt", "scene") == read_stored_columns("udcsit", "scene")


def test_twin_keeps_scenes(dataset_with_scenes):
    simulate("udcsit", "twin")
    assert read_stored_columns("twin", "scene") == read_stored_columns("udcsit", "scene")


def test_annotated_scene_names_are_normalized(dataset_with_scenes, scene_detection):
    annotations = write_lines(Path("names.csv"), "FILENAME;scene", "4; The  HALL", "5;unknown", "6;7.0")
    build("udcsit", annotations=annotations)
    difference = diff_revisions(scene_detection.directory / "udcsit", "udcsit")
    new_scenes = [pair["changes"]["scene"][1] for pair in difference.relabelled]
    assert new_scenes == ["the hall", None, "7"]


def test_second_detection_keeps_stored_scenes_and_backs_up_the_edited_file(dataset_with_scenes, run_udcsit):
    annotations = write_lines(Path("scenes.csv"), "\ufeffFilename,Scene", "4,hall", "5,hall", "43,hall", "2,yard")
    edited_content = annotations.read_bytes()
    make_source(Path("added"), {"9": make_view(4, 9), "10": make_view(30, 10)})
    build(["udcsit", "added"], annotations="scenes.csv")

    status, stdout = run_udcsit("scenes", "--resplit", "-o", "scenes.csv")
    assert status == 0
    assert "scene-1 is merged with yard" in stdout
    assert [path.read_bytes() for path in Path().glob("scenes.csv.*.orig")] == [edited_content]

    build("udcsit", annotations="scenes.csv")
    split_by_id = {}
    scene_by_id = {}
    for key, scene in read_stored_columns("udcsit", "scene").items():
        split, pair_id = key.split("/")
        split_by_id[pair_id] = split
        scene_by_id[pair_id] = scene
    for pair_id in ("4", "5", "9", "43"):
        assert scene_by_id[pair_id] == "hall"
        assert split_by_id[pair_id] == split_by_id["4"]
    assert scene_by_id["2"] == "scene-1"
    assert scene_by_id["10"] == "scene-10"


def test_pair_with_replaced_pixels_loses_its_scene(dataset_with_scenes):
    make_source(Path("replacement/train"), {"1": make_view(20, 1)})
    build(["udcsit", "replacement"], replace=True)
    scenes = read_stored_columns("udcsit", "scene")
    assert scenes["train/1"] is None
    assert scenes["train/2"] == "scene-1"
    assert find_scenes(locate_revision("udcsit")).scenes[:2] == ["scene-1/2", "scene-1"]


def test_evaluate_scores_seen_and_unseen_scenes_separately(dataset_with_scenes, run_udcsit):
    validation = load_dataset("udcsit", split="validation")
    seen_psnr, *unseen_psnrs = (
        -10 * np.log10(np.mean((row["lq"] / 1023 - row["gt"] / 1023) ** 2)) for row in validation
    )
    for dataset in (validation.shuffle(seed=0), "udcsit"):
        scores = evaluate(None, dataset)
        assert scores.mean("psnr", "Seen scenes") == pytest.approx(seen_psnr, abs=1e-3)
        assert scores.mean("psnr", "Unseen scenes") == pytest.approx(np.mean(unseen_psnrs), abs=1e-3)
    _, stdout = run_udcsit("evaluate")
    seen_line = next(line for line in stdout.splitlines() if line.startswith("Seen"))
    assert f"{seen_psnr:.2f}" in seen_line


def test_no_scene_counts_as_unseen_while_a_training_pair_has_no_scene(dataset_with_scenes):
    make_source(Path("added"), {"9": make_view(30, 9)})
    summary = build(["udcsit", "added"])
    assert any(remark.startswith("1 in train with no scene: 9;") for remark in summary.remarks)
    assert "Unseen scenes" not in str(evaluate(None, "udcsit"))


def test_comparison_splits_share_no_scene(dataset_with_scenes, tmp_path):
    make_feng_s(tmp_path / "download", train_scene_count=6)
    feng_directory = build(tmp_path / "download", "feng").output
    splits = comparison_splits("udcsit", feng_directory)["udcsit"]
    ids_by_split = {name: sorted(map(int, split["id"])) for name, split in splits.items()}
    assert ids_by_split == {"train": [4, 5, 6, 7, 8], "validation": [41, 43], "test": [47, 48]}


def test_resplit_applies_only_when_its_annotation_file_is_built(source, run_udcsit):
    original = build(source, align="none")
    status, _ = run_udcsit("scenes", "--resplit", "-o", "resplit.csv")
    assert status == 0
    assert locate_revision("udcsit").manifest == original.manifest

    assert build("udcsit", annotations="resplit.csv").pairs == original.pairs
    assert build(source).pairs == original.pairs
    scene_seeds_by_split = defaultdict(set)
    for key in read_stored_columns("udcsit", "id"):
        split, pair_id = key.split("/")
        scene_seeds_by_split[split].add(SCENE_SEED_BY_ID[int(pair_id)])
    assert sum(map(len, scene_seeds_by_split.values())) == 9
    assert "The splits differ from the source's" in Path("udcsit/README.md").read_text()


@pytest.fixture(scope="module")
def repeated_id_directory(tmp_path_factory):
    """A dataset with the id 1 in every split. Its test split has no GT, and shows the scene of train/2."""
    directory = tmp_path_factory.mktemp("repeated")
    make_source(directory / "source/train", {"1": make_view(1, 1), "2": make_view(2, 2)})
    make_source(directory / "source/val", {"1": make_view(3, 1)})
    _, lq = make_view(2, 3)
    save_frame(directory / "source/test/input/1.npy", lq)
    return build(directory / "source", directory / "udcsit", align="none").output


def test_resplit_rejects_repeated_ids(repeated_id_directory, run_udcsit):
    message, _ = run_udcsit("scenes", repeated_id_directory, "--resplit", "-o", "scenes.csv")
    assert "ids repeat" in message


def test_scenes_command_does_not_overwrite_a_label_file(repeated_id_directory, run_udcsit):
    label_file = write_lines(Path("labels.csv"), "Filename,Streak")
    status, _ = run_udcsit("scenes", repeated_id_directory, "-o", label_file)
    assert status == 2


def test_scenes_are_assigned_with_repeated_ids_and_a_split_without_gt(repeated_id_directory, run_udcsit):
    shutil.copytree(repeated_id_directory, "udcsit", symlinks=True)
    for _ in range(2):  # The second run overwrites the output of the first.
        status, _ = run_udcsit("scenes", "-o", "scenes.csv")
        assert status == 0
    build("udcsit", annotations="scenes.csv")
    scenes = read_stored_columns("udcsit", "scene")
    assert scenes["train/2"] == scenes["test/1"]
    assert len(set(scenes.values())) == 3


@given(
    scene_sizes=st.lists(st.integers(1, 9), min_size=3, max_size=40),
    ninths=st.integers(0, 9),
    seed=st.integers(0, 2**32 - 1),
)
def test_resplit_reaches_any_feasible_size_without_dividing_a_scene(scene_sizes, ninths, seed):
    scene_ids = np.repeat(np.arange(len(scene_sizes)), scene_sizes)
    pair_count = len(scene_ids)
    # The size is feasible because it is the total of a prefix of the scenes.
    prefix_length = 1 + ninths * (len(scene_sizes) - 2) // 9
    requested_size = sum(scene_sizes[:prefix_length])
    split_sizes = [pair_count - requested_size, requested_size]
    indicators = np.random.default_rng(seed).random((pair_count, 3)) < 0.3
    is_held_out = np.zeros(pair_count, bool)

    splits = assign_stratified_splits(scene_ids, indicators, split_sizes, is_held_out, seed)
    assert splits.sum() == requested_size
    assert len(set(zip(scene_ids, splits, strict=True))) == len(scene_sizes)
    repeated_splits = assign_stratified_splits(scene_ids, indicators, split_sizes, is_held_out, seed)
    assert repeated_splits.tolist() == splits.tolist()


def test_resplit_stratifies_the_real_labels(samples_directory):
    _, *rows = csv.reader((samples_directory / "annotation_udc_sit.csv").read_text("utf-8-sig").splitlines())
    rows.sort(key=lambda row: int(row[0]))
    label_values = np.array([row[2:] for row in rows], int)
    indicators = np.hstack([label_values == value for value in range(4)])
    scene_ids = np.cumsum(np.random.default_rng(0).random(len(rows)) < 0.35)
    is_held_out = scene_ids % 50 == 0

    splits = assign_stratified_splits(scene_ids, indicators, [1864, 238, 238], is_held_out, seed=0)
    assert np.bincount(splits).tolist() == [1864, 238, 238]
    assert splits[is_held_out].all()
    for split_index in range(3):
        frequency_errors = indicators[splits == split_index].mean(axis=0) - indicators.mean(axis=0)
        assert np.abs(frequency_errors).max() < 0.01
