"""Datasets and published revisions of every released format open whole, and can be rebuilt and published again.

`tests/released/make.py` wrote the fixtures with the released code. The expected pixels are windows of the source files.
"""

import hashlib
import shutil
from pathlib import Path

import datasets
import numpy as np
import pytest

from flare_trials import compute_pair_maps
from support.http_server import FileServer
from support.pairs import (
    assert_contains_pairs,
    make_pair,
    make_source,
    read_directory,
    read_stored_columns,
    write_lines,
)
from support.released import FORMAT_1, RELEASED_FIXTURES, SOURCE_SIZE, TRUE_SHIFTS
from support.remote_datasets import assert_source_patches
from udcsit_builder import build, publish
from udcsit_builder.commands.diff import diff_revisions
from udcsit_datasets import UdcsitError, load_dataset, preview
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.format.schema import MAP_COLUMNS
from udcsit_loaders import patch_loader

STORED_SHIFTS = {number: TRUE_SHIFTS[number] for number in (1, 2, 5)} | {3: (-1, 2)}  # Pair 3 has an override.
LABEL_COLUMNS = ("environment", "time_of_day", "light_source", "glare", "shimmer", "streak")
V1_LABELS = {
    "train/1": (0, 0, 2, True, False, False),
    "train/2": (1, 1, 1, False, True, False),
    "train/3": (1, 2, 3, True, None, False),
    "validation/5": (0, 1, 0, False, False, False),
}
V2_LABELS = V1_LABELS | {"train/2": (1, 1, 1, False, True, True)}
EXPECTED_STREAKS = {name: labels[-1] for name, labels in V2_LABELS.items()}

only_format_1 = pytest.mark.parametrize("released", [FORMAT_1], indirect=True, ids=[FORMAT_1.name])


@pytest.fixture(autouse=True, params=RELEASED_FIXTURES, ids=lambda fixture: fixture.name)
def released(request, tmp_path, monkeypatch):
    """Each fixture, extracted in the working directory."""
    request.param.extract_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


@pytest.fixture
def expected_pairs():
    pairs = {}
    for number, (dy, dx) in STORED_SHIFTS.items():
        gt, lq = (np.load(f"captures/{role}/{number}.npy").transpose(2, 0, 1) for role in ("GT", "input"))
        windows = gt[:, 4:68, 4:68], lq[:, 4 + dy : 68 + dy, 4 + dx : 68 + dx]
        pairs[str(number)] = tuple(window.astype(np.uint16) for window in windows)
    return pairs


@pytest.fixture
def revision_id():
    return hashlib.sha256(Path("udcsit/manifest.json").read_bytes()).hexdigest()[:16]


def delete_dataset_files(*patterns):
    for pattern in patterns:
        for path in Path("udcsit").glob(pattern):
            path.unlink()


def assert_complete_dataset(location, expected_pairs, expected_labels=V2_LABELS):
    """Assert that `location` has every pixel and label, and that its `annotations` config has the same labels."""
    ds = load_dataset(location)
    assert_contains_pairs(ds, expected_pairs)
    labels = {
        f"{split}/{row['id']}": tuple(row[column] for column in LABEL_COLUMNS)
        for split, rows in ds.items()
        for row in rows
    }
    assert labels == expected_labels
    assert read_stored_columns(location, *LABEL_COLUMNS) == expected_labels


def test_fixture_has_the_released_form(released):
    manifest = Manifest.from_directory(Path("udcsit"))
    assert manifest.format_version == released.format_version
    assert manifest.compact == released.compact
    assert manifest.maps_version == 1


@pytest.mark.parametrize(("location", "labels"), [("udcsit", V2_LABELS), ("lab@v1", V1_LABELS), ("lab", V2_LABELS)])
def test_every_pixel_and_label_loads(expected_pairs, location, labels):
    assert_complete_dataset(location, expected_pairs, labels)


def test_dataset_loads_under_its_original_revision_id(revision_id):
    assert len(load_dataset("udcsit", revision=revision_id, split="train")) == 3


def test_upstream_loader_reads_every_pixel(released, expected_pairs):
    ds = datasets.load_from_disk("lab/revisions/v2")
    if not released.compact:
        assert_contains_pairs(ds, expected_pairs)
        return
    import blosc2

    for row in (*ds["train"].with_format(None), *ds["validation"].with_format(None)):
        frames = [blosc2.ndarray_from_cframe(row[role]["blosc2"])[:] for role in ("gt", "lq")]
        np.testing.assert_array_equal(frames, expected_pairs[row["id"]])


@pytest.mark.parametrize("is_remote", [False, True])
def test_loader_returns_every_pixel_and_label(expected_pairs, tmp_path, is_remote):
    with FileServer() as server:
        location = server.add_directory(Path("lab")) if is_remote else "lab"
        options = {"cache_dir": tmp_path / "cache"} if is_remote else {}
        batches = list(patch_loader(f"{location}@v2", split="train", size=None, batch_size=1, raw=True, **options))
    assert_source_patches(batches, expected_pairs)
    labels = {batch["id"][0]: [int(batch[column]) for column in LABEL_COLUMNS] for batch in batches}
    assert labels == {"1": [0, 0, 2, 1, 0, 0], "2": [1, 1, 1, 0, 1, 1], "3": [1, 2, 3, 1, -1, 0]}


@pytest.mark.parametrize("command", ["info", "report", "export", "simulate", "evaluate"])
def test_command_reads_published_revision(run_udcsit, command):
    assert run_udcsit(command, "lab@v2")[0] == 0


def test_info_prints_the_maps_version_before_and_after_a_rebuild(run_udcsit):
    assert "\nmaps: version 1\n" in run_udcsit("info")[1]
    build("udcsit")
    assert "\nmaps: version 2\n" in run_udcsit("info")[1]


def test_verify_accepts_intact_shards_and_detects_a_changed_bit(run_udcsit):
    assert [run_udcsit("verify", location)[0] for location in ("udcsit", "lab@v1", "lab@v2")] == [0, 0, 0]
    (shard_path,) = Path("udcsit/train").glob("*.arrow")
    content = bytearray(shard_path.read_bytes())
    content[len(content) // 2] ^= 1
    shard_path.write_bytes(content)
    status, output = run_udcsit("verify", "udcsit")
    assert status == 1
    assert shard_path.name in output


def test_publish_to_existing_tag_is_unchanged():
    assert publish("udcsit", "./lab", tag="v2").status == "unchanged"


def test_publish_preserves_revision_id(revision_id):
    publish("udcsit", "./other_lab", tag="v1")
    assert Manifest.from_directory(Path("other_lab/revisions/v1")).revision == revision_id


@pytest.mark.parametrize("sources", [["captures"], ["udcsit", "captures"], ["lab@v1", "captures", "captures"]])
def test_rebuild_preserves_pixels_labels_and_overrides(released, expected_pairs, sources):
    for source in sources:
        summary = build(source)
        assert len(summary.changes.kept + summary.changes.remade) == 4
        assert summary.manifest.format_version == 2
        assert summary.manifest.compact == released.compact
        assert summary.manifest.license == "cc0-1.0"
        assert_complete_dataset("udcsit", expected_pairs)
    assert [(override.id, override.shift) for override in summary.manifest.overrides] == [("3", (-1, 2)), ("4", None)]
    scene = None if released is FORMAT_1 else "hall"
    assert list(read_stored_columns("udcsit", "scene").values()) == [scene, scene, None, None]
    assert build(sources[-1]).shards_written == 0


def test_published_revision_rebuilds_in_the_other_form(released, expected_pairs):
    summary = build("lab@v1", "copy", compact=not released.compact)
    assert summary.manifest.compact != released.compact
    assert_complete_dataset("copy", expected_pairs, V1_LABELS)


def test_rebuild_without_sources_computes_current_maps(expected_pairs, run_udcsit):
    shutil.rmtree("captures")
    assert run_udcsit("build", "udcsit")[0] == 0
    for key, stored_maps in read_stored_columns("udcsit", *MAP_COLUMNS).items():
        pair_id = key.partition("/")[2]
        expected_maps = compute_pair_maps(*expected_pairs[pair_id])
        for column, stored_map in zip(MAP_COLUMNS, stored_maps, strict=True):
            assert np.array_equal(stored_map, expected_maps[column]), column


def test_further_revision_lists_its_changes_and_preserves_earlier_ones(expected_pairs):
    published_files = [read_directory(Path("lab/revisions", tag)) for tag in ("v1", "v2")]
    build("udcsit", annotations=write_lines(Path("fix.csv"), "id,glare", "5,yes"))
    changes = publish("udcsit", "./lab", tag="v3").changes
    assert [line.rpartition(": ")[2] for line in changes] == ["5", "1, 2, 3, 5"]
    assert_complete_dataset("lab", expected_pairs, V2_LABELS | {"validation/5": (0, 1, 0, True, False, False)})
    assert [read_directory(Path("lab/revisions", tag)) for tag in ("v1", "v2")] == published_files


@only_format_1
def test_changed_pixels_require_replace_without_source_hashes():
    make_source(Path("captures"), {"1": make_pair(9, SOURCE_SIZE)})
    with pytest.raises(UdcsitError, match=r"replace the pixels of 1 pair \(train/1\)"):
        build("captures")
    build("captures", replace=True)
    assert read_stored_columns("udcsit", "streak") == EXPECTED_STREAKS


def test_pair_moved_to_another_split_is_not_duplicated():
    shutil.copytree("captures", "train", ignore=shutil.ignore_patterns("*.csv"))
    assert read_stored_columns(build(["udcsit", "train"]).output, "streak") == EXPECTED_STREAKS


@only_format_1
def test_coverage_of_missing_map_is_nan():
    batch = next(iter(patch_loader(load_dataset("udcsit", split="train"), size=16)))
    assert batch["glare_cover"].isnan().all()


@only_format_1
def test_request_for_missing_map_suggests_rebuild():
    ds = load_dataset("udcsit", split="train")
    message = "`udcsit build udcsit`"
    with pytest.raises(UdcsitError, match=message):
        patch_loader(ds, size=16, focus="glare")
    with pytest.raises(UdcsitError, match=message):
        patch_loader("udcsit", size=16, maps=True)
    with pytest.raises(UdcsitError, match=message):
        preview(ds[0], maps=True)


@only_format_1
def test_bayer_pattern_and_crop_are_preserved_until_planes_is_given():
    columns = ("bayer_pattern", "orientation")
    make_source(Path("more"), {"9": make_pair(9, SOURCE_SIZE)})
    build("udcsit")
    for sources in (["udcsit", "more"], ["captures", "more"]):
        assert build(sources).manifest.splits["train"].shape == (4, 64, 64)
        assert set(read_stored_columns("udcsit", *columns).values()) == {("GBRG", 2)}
    build(["captures", "more"], planes="GRBG")
    assert set(read_stored_columns("udcsit", *columns).values()) == {("GRBG", 1)}
    assert len(diff_revisions("lab@v2", "udcsit").changed_pixels) == 4


def test_annotation_file_of_new_source_labels_new_pairs_and_preserves_overrides():
    make_source(Path("test"), {"47": make_pair(47, SOURCE_SIZE, (1, 2))})
    write_lines(Path("test/labels.csv"), "Filename,Streak", "2,0", "47,1")
    build("udcsit")
    output_directory = build(["udcsit", "test"]).output
    assert read_stored_columns(output_directory, "streak") == EXPECTED_STREAKS | {"test/47": True}


@only_format_1
def test_build_reports_pairs_whose_ids_are_unrecoverable():
    delete_dataset_files("train/*.arrow", "*/train-*.arrow")
    for options in ({}, {"mend": True, "replace": True}):
        with pytest.raises(UdcsitError, match="no intact file has the ids of 3 pairs"):
            build(["udcsit", "captures"], **options)
    assert build("captures", replace=True).pairs == {"train": 3, "validation": 1}


@only_format_1
@pytest.mark.parametrize("source", ["captures", "lab@v1"])
@pytest.mark.parametrize("is_migrated", [False, True])
def test_repair_works_without_source_hashes(expected_pairs, source, is_migrated):
    if is_migrated:
        build("udcsit")
    delete_dataset_files("train/*.arrow", "annotations/train-*.arrow")
    if not is_migrated:
        with pytest.raises(UdcsitError, match="the manifest has no source hash"):
            build(source, mend=True)
    build(source, mend=True, replace=not is_migrated)
    assert_contains_pairs(load_dataset("udcsit"), expected_pairs)
    assert read_stored_columns("udcsit", "streak") == EXPECTED_STREAKS


def test_rebuild_makes_a_changed_pixel_detectable_by_byte_range(tmp_path):
    (shard,) = build("udcsit", "udcsit", compact=False).manifest.splits["train"].shards
    content = bytearray(Path("udcsit", shard.path).read_bytes())
    content[content.index(load_dataset("udcsit", split="train")[2]["gt"].tobytes()) + 9] ^= 1
    with FileServer() as server:
        url = server.add_directory(Path("udcsit"))
        server.files[f"udcsit/{shard.path}"] = bytes(content)
        with pytest.raises(UdcsitError, match="does not match the checksum of band 0"):
            list(patch_loader(url, size=None, cache_dir=tmp_path / "cache"))
