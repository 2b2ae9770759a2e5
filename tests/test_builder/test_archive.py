"""Tests of builds from a tar archive, in one file or in slices."""

import gc
import shutil
import tarfile

import pyarrow as pa
import pytest

from support.pairs import (
    assert_contains_pairs,
    make_annotation_row,
    make_download,
    make_source,
    read_directory,
    write_annotation_file,
)
from udcsit_builder import build
from udcsit_builder.sources import official
from udcsit_builder.sources.archives.reader import Archive
from udcsit_builder.storage.writer import ShardWriter
from udcsit_datasets import UdcsitError, load_dataset


@pytest.fixture
def archive_reads(monkeypatch):
    """A list that receives the `Archive` each time one is read."""
    archives = []
    extract_files = Archive.extract_files

    def record_and_extract(archive, *arguments, **options):
        archives.append(archive)
        return extract_files(archive, *arguments, **options)

    monkeypatch.setattr(Archive, "extract_files", record_and_extract)
    return archives


def test_unordered_slices_give_the_same_dataset_as_the_extracted_archive(tmp_path, archive_reads):
    slices, pairs = make_download(tmp_path / "download", slice_count=11)
    test_directory = tmp_path / "held back"
    pairs |= make_source(test_directory, [47, 48])
    build([*slices[::-1], test_directory], tmp_path / "from-slices", align="none")
    ds = load_dataset(tmp_path / "from-slices")
    assert_contains_pairs(ds, pairs)
    assert ds.num_rows == {"train": 6, "validation": 2, "test": 2}
    assert len(archive_reads) == 1

    (archive_path,), _ = make_download(tmp_path / "unsliced")
    with tarfile.open(archive_path) as tar:
        tar.extractall(tmp_path, filter="data")
    build([tmp_path / "UDC-SIT", test_directory], tmp_path / "from-extracted", align="none")
    build([tmp_path / "download", test_directory], tmp_path / "from-directory", align="none")
    expected_files = read_directory(tmp_path / "from-slices")
    assert read_directory(tmp_path / "from-extracted") == expected_files
    assert read_directory(tmp_path / "from-directory") == expected_files


def test_rebuild_reads_the_archive_only_if_pixels_change(tmp_path, archive_reads):
    slices, pairs = make_download(tmp_path / "download")
    output_directory = tmp_path / "out"
    build(slices, output_directory, align="none")
    assert build(slices, output_directory, align="none").shards_written == 0

    annotation_file = write_annotation_file(tmp_path / "new.csv", [[2, *make_annotation_row(4)[1:]]])
    build(slices, output_directory, align="none", annotations=annotation_file)
    assert len(archive_reads) == 1
    assert load_dataset(output_directory)["train"][1]["streak"]

    build(slices, output_directory, align="none", crop=(96, 64))
    cropped_pairs = {pair_id: (gt[..., 8:72], lq[..., 8:72]) for pair_id, (gt, lq) in pairs.items()}
    assert_contains_pairs(load_dataset(output_directory), cropped_pairs)


def measure_disk_usage(directory):
    """Return the total size in bytes of the files in `directory`, including hidden files."""
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.mark.parametrize("is_official", [False, True])
def test_peak_disk_usage_is_bounded_by_dataset_size(tmp_path, monkeypatch, is_official):
    monkeypatch.setattr(official, "OFFICIAL_SHAPE", (4, 512, 512 if is_official else 513))
    slices, _ = make_download(tmp_path / "download", range(1, 25), size=(512, 512))
    output_directory = tmp_path / "out"
    usage_samples = []
    write_batch = ShardWriter.write_batch

    def write_and_record_usage(*arguments):
        write_batch(*arguments)
        usage_samples.append(measure_disk_usage(output_directory))

    monkeypatch.setattr(ShardWriter, "write_batch", write_and_record_usage)
    manifest = build(slices, output_directory, align="none", workers=1).manifest
    assert bool(manifest.credits) == is_official
    final_usage = measure_disk_usage(output_directory)
    dataset_size = sum(map(len, read_directory(output_directory).values()))
    assert max(usage_samples) < 1.5 * final_usage < 1.6 * dataset_size


@pytest.mark.parametrize(
    ("slice_indices", "message"),
    [([1, 2, 3], "first slice is missing"), ([0, 1, 3], "slice 3 is missing"), ([0, 1, 2], "is truncated")],
)
def test_build_rejects_archive_with_missing_slice(tmp_path, slice_indices, message):
    slices, _ = make_download(tmp_path / "download", slice_count=4)
    with pytest.raises(UdcsitError, match=message):
        build([slices[index] for index in slice_indices], tmp_path / "out", align="none")


@pytest.mark.parametrize("relative_offset", [0.3, 0.6, 0.9999])
def test_build_rejects_archive_with_flipped_bit(tmp_path, relative_offset):
    (archive_path,), _ = make_download(tmp_path / "download")
    content = bytearray(archive_path.read_bytes())
    content[int(relative_offset * len(content))] ^= 16
    archive_path.write_bytes(content)
    with pytest.raises(UdcsitError, match=archive_path.name):
        build(archive_path, tmp_path / "out", align="none")


def test_member_names_are_not_used_as_extraction_paths(tmp_path):
    content = b"unrelated,table"
    extra_members = [("../../../../relative.csv", content), (f"{tmp_path}/absolute.csv", content)]
    slices, pairs = make_download(tmp_path / "download", extra_members=extra_members)
    output_directory = tmp_path / "parent" / "out"
    build(slices, output_directory, align="none")
    assert_contains_pairs(load_dataset(output_directory), pairs)
    shutil.rmtree(tmp_path / "download")
    assert not list(tmp_path.rglob("*.csv"))


def test_compact_build_retains_no_frames_in_memory(tmp_path):
    slices, _ = make_download(tmp_path / "download", range(1, 25), size=(256, 256))
    gc.collect()
    initial_bytes = pa.total_allocated_bytes()
    manifest = build(slices, tmp_path / "out", align="none", compact=True, workers=1).manifest
    gc.collect()
    retained_bytes = pa.total_allocated_bytes() - initial_bytes
    assert retained_bytes < sum(shard.size for shard in manifest.iterate_shards()) / 4
