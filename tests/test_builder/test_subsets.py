"""Building a subset with `split`, `where` and `limit`, and recording that a dataset is one."""

import csv
import json
import shlex

import numpy as np
import pytest

from support.pairs import assert_contains_pairs, make_annotation_row, make_download, read_directory, write_lines
from udcsit_builder import build, export, publish, simulate
from udcsit_builder.pipeline.pair import Origin, PairAnnotations, PlannedPair
from udcsit_builder.pipeline.subsets import SubsetSelection
from udcsit_builder.sources.archives import reader as archive_reader
from udcsit_datasets import UdcsitError, load_dataset
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.labels import LABELS
from udcsit_loaders import evaluate

STREAK_COLUMN_INDEX = 6
OFFICIAL_PAIR_COUNT = 2340


def read_ids(directory):
    """Return the sorted integer ids of all splits."""
    return sorted(int(pair_id) for split in load_dataset(directory).values() for pair_id in split["id"])


@pytest.fixture(scope="module")
def six_pair_subset(small_dataset, tmp_path_factory):
    return build(small_dataset.directory, tmp_path_factory.mktemp("subset") / "udcsit", limit=6)


@pytest.mark.parametrize("source_type", ["files", "dataset"])
def test_split_and_where_select_the_matching_pairs(small_dataset, run_udcsit, tmp_path, source_type):
    expected_ids = [pair_id for pair_id in range(1, 41) if make_annotation_row(pair_id)[STREAK_COLUMN_INDEX]]
    expected_pairs = {str(pair_id): small_dataset.pairs[str(pair_id)] for pair_id in expected_ids}
    arguments = [small_dataset.source, "--align", "none"] if source_type == "files" else [small_dataset.directory]
    status, _ = run_udcsit("build", *arguments, "--split", "train", "--where", "streak=yes", "-o", "subset")
    assert status == 0
    assert_contains_pairs(load_dataset(tmp_path / "subset"), expected_pairs)
    assert read_ids(tmp_path / "subset") == expected_ids


def test_limit_selects_pairs_determined_by_the_seed(small_dataset, tmp_path):
    from_files = build(small_dataset.source, tmp_path / "from-files", limit=16, align="none")
    selected_ids = read_ids(from_files.output)
    assert from_files.pairs["validation"] == 2
    assert len(selected_ids) == 16

    rebuilt = build(small_dataset.source, from_files.output, limit=16)
    assert rebuilt.manifest.revision == from_files.manifest.revision
    from_dataset = build(small_dataset.directory, tmp_path / "from-dataset", limit=16)
    assert read_ids(from_dataset.output) == selected_ids
    reseeded = build(small_dataset.directory, tmp_path / "reseeded", limit=16, seed=1)
    assert read_ids(reseeded.output) != selected_ids


def make_randomly_labeled_pair(pair_id, rng):
    """Return a planned pair whose label indices are skewed towards 0."""
    label_indices = {label: int(rng.random() ** 2 * len(values)) for label, values in LABELS.items()}
    return PlannedPair(str(pair_id), "train", Origin(), PairAnnotations.from_values(label_indices, {}))


@pytest.mark.parametrize("limit", [10, 48, 500])
def test_limit_preserves_label_frequencies_in_any_pair_order(limit):
    rng = np.random.default_rng(limit)
    pairs = [make_randomly_labeled_pair(pair_id, rng) for pair_id in range(OFFICIAL_PAIR_COUNT)]
    selected_pairs = SubsetSelection(limit=limit).select_pairs(pairs)
    assert len(selected_pairs) == limit
    assert selected_pairs == SubsetSelection(limit=limit).select_pairs(pairs[::-1])
    for label, values in LABELS.items():
        for label_index in range(len(values)):
            total_count = sum(pair.labels[label] == label_index for pair in pairs)
            selected_count = sum(pair.labels[label] == label_index for pair in selected_pairs)
            assert abs(selected_count - total_count * limit / OFFICIAL_PAIR_COUNT) < 3


def test_cards_and_scores_declare_a_subset_until_all_pairs_are_added(small_dataset, run_udcsit, tmp_path):
    directory = build(small_dataset.directory, tmp_path / "udcsit", limit=16).output
    annotations = write_lines(tmp_path / "overrides.csv", "id,glare", f"{read_ids(directory)[0]},1")
    build(directory, directory, annotations=annotations)
    twin_directory = simulate(directory, tmp_path / "twin").output
    scores = evaluate(None, load_dataset(directory, split="validation"))
    outputs = {
        "card": (directory / "README.md").read_text(),
        "twin card": (twin_directory / "README.md").read_text(),
        "info command": run_udcsit("info")[1],
        "evaluate command": run_udcsit("evaluate", directory, "--split", "validation")[1],
        "scores as text": str(evaluate(None, directory)),
        "scores as Markdown": scores.to_markdown(),
        "scores as LaTeX": scores.to_latex(),
        "scores as JSON": json.loads(scores.to_json())["subsets"][0],
        "scores as CSV": next(csv.DictReader(scores.to_csv().splitlines()))["subset"],
    }
    source_revision = Manifest.from_directory(small_dataset.directory).revision
    expected_notice = f"A subset of the 48 pairs of its sources, revision {source_revision}, chosen by"
    for output_name, text in outputs.items():
        assert expected_notice in text, output_name

    completed = build([directory, small_dataset.directory], directory)
    assert not completed.manifest.subsets
    assert "subset" not in str(evaluate(None, directory))


def test_shrinking_a_dataset_requires_replace_and_keeps_its_overrides(small_dataset, tmp_path):
    annotations = write_lines(tmp_path / "overrides.csv", "id,streak,drop", "1,1,", "2,,yes")
    directory = build(small_dataset.directory, tmp_path / "udcsit", annotations=annotations).output
    original_files = read_directory(directory)
    with pytest.raises(UdcsitError, match=r"(?s)remove 45 pairs.*--split test -o"):
        build(directory, directory, split="test")
    assert read_directory(directory) == original_files

    build(directory, directory, split="test", replace=True)
    assert read_ids(directory) == [47, 48]

    build(small_dataset.source, directory)
    train = load_dataset(directory, split="train")
    assert train[0]["id"] == "1"
    assert train[0]["streak"] == np.True_
    assert train[1]["id"] == "3"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "val"}, "validation"),
        ({"where": {"streaks": True}}, "streak"),
        ({"limit": 0}, "limit"),
        ({"split": "test", "where": {"shimmer": False}}, "selects none of the 48 pairs"),
    ],
)
def test_invalid_selection_is_rejected(small_dataset, tmp_path, options, message):
    with pytest.raises(UdcsitError, match=message):
        build(small_dataset.directory, tmp_path / "udcsit", **options)


def test_only_the_selected_frames_of_an_archive_are_spooled(tmp_path, monkeypatch):
    make_download(tmp_path / "download")
    written_paths = []
    open_atomic_writer = archive_reader.open_atomic_writer

    def open_recording_writer(path):
        written_paths.append(path)
        return open_atomic_writer(path)

    monkeypatch.setattr(archive_reader, "open_atomic_writer", open_recording_writer)
    summary = build(tmp_path / "download", tmp_path / "udcsit", split="validation")
    assert read_ids(summary.output) == [41, 42]
    assert len(written_paths) == 4 + 1


def test_only_the_selected_shards_are_downloaded(small_dataset, hub, tmp_path):
    publish(small_dataset.directory, "lab/complete", tag="v1")
    hub.request_log.clear()
    summary = build("lab/complete@v1", tmp_path / "udcsit", split="test")
    assert read_ids(summary.output) == [47, 48]
    downloaded_splits = {request.split("/")[-2] for request in hub.request_log if "/pairs-" in request}
    assert downloaded_splits == {"test"}


def test_selection_applies_only_to_added_pairs(small_dataset, tmp_path):
    directory = build(small_dataset.source, tmp_path / "udcsit", split="test", align="none").output
    sources = [directory, small_dataset.source]
    manifest = build(sources, directory, split="validation").manifest
    assert read_ids(directory) == list(range(41, 49))
    assert [subset.chosen_by for subset in manifest.subsets] == ["--split test", "--split validation"]
    assert build(sources, directory, split="validation").manifest == manifest


def test_command_suggested_by_verify_repairs_a_subset(small_dataset, run_udcsit, tmp_path):
    summary = build(small_dataset.source, tmp_path / "udcsit", limit=9, seed=3, align="none", compact=True)
    next(summary.output.glob("train/*.arrow")).unlink()
    _, stdout = run_udcsit("verify", "--json")
    repair_command = json.loads(stdout)["mend"]
    status, _ = run_udcsit(*shlex.split(repair_command)[1:])
    assert status == 0
    assert Manifest.from_directory(summary.output) == summary.manifest


def test_export_keeps_the_subset_record(six_pair_subset, tmp_path):
    export(six_pair_subset.output, tmp_path / "exported")
    rebuilt = build(tmp_path / "exported", tmp_path / "rebuilt")
    assert rebuilt.manifest.subsets == six_pair_subset.manifest.subsets


def test_save_to_disk_keeps_the_subset_record(six_pair_subset, tmp_path):
    load_dataset(six_pair_subset.output).save_to_disk(tmp_path / "saved")
    rebuilt = build(tmp_path / "saved", tmp_path / "rebuilt")
    assert rebuilt.manifest.subsets == six_pair_subset.manifest.subsets


def test_filtered_export_is_recorded_as_a_subset(small_dataset, tmp_path):
    export(small_dataset.directory, tmp_path / "exported", where={"streak": True})
    (subset,) = build(tmp_path / "exported", tmp_path / "rebuilt").manifest.subsets
    assert subset.pairs == 48
    assert subset.chosen_by == "--where streak=true"
