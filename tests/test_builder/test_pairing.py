"""How a build finds and pairs files in directories and archives, and which sources it rejects."""

import gzip
import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import pytest

from support.pairs import (
    assert_contains_pairs,
    make_download,
    make_pair,
    make_source,
    read_stored_columns,
    save_frame,
    write_lines,
)
from udcsit_builder import build
from udcsit_builder.sources.readers import npy
from udcsit_datasets import UdcsitError, load_dataset

PAIRS = {str(number): make_pair(number) for number in (1, 2, 3)}
ZIP_END_RECORD_SIZE = 22


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def source_files():
    """The paths of `PAIRS` in `source/GT` and `source/input`, sorted by file name."""
    source = write_pairs("GT/{}", "input/{}")
    return sorted(source.glob("*/*"), key=lambda path: path.name)


@pytest.fixture
def drive_parts(source_files):
    """The names of three zip files into which Google Drive might split `source_files`."""
    return [write_zip(f"pairs-20270102T101500Z-1-00{index + 1}.zip", source_files[index::3]) for index in range(3)]


def write_pairs(gt_template, input_template, root="source"):
    """Save `PAIRS` under `root`, at the paths that the templates give for each id, and return `root` as a Path."""
    for pair_id, (gt, lq) in PAIRS.items():
        save_frame(Path(root, gt_template.format(pair_id) + ".npy"), gt)
        save_frame(Path(root, input_template.format(pair_id) + ".npy"), lq)
    return Path(root)


def write_zip(zip_name, paths, get_member_name=str):
    with zipfile.ZipFile(zip_name, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in paths:
            archive.writestr(get_member_name(path), path.read_bytes())
    return zip_name


def encode_tar(paths, get_member_name=str):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        for path in paths:
            archive.add(path, get_member_name(path))
    return buffer.getvalue()


def format_with_backslashes(path):
    return str(path).replace("/", "\\")


def assert_builds_all_pairs(sources, id_template="{}"):
    """Assert that a build of `sources` contains exactly `PAIRS`, under the ids that `id_template` gives."""
    expected = {id_template.format(pair_id): pair for pair_id, pair in PAIRS.items()}
    assert_contains_pairs(load_dataset(build(sources).output), expected)


@pytest.mark.parametrize("root", ["source", "udc", "clean"])
@pytest.mark.parametrize(
    ("gt_template", "input_template", "id_template"),
    [
        ("high/{}", "Low/{}", "{}"),
        ("val_sharp/{}", "val_blur/{}", "{}"),
        ("GT/{}_gt", "input/{}_udc", "{}"),
        ("GT/{}", "input/input-{}", "{}"),
        ("{}_clean", "{}_noisy", "{}"),
        ("GT_{}", "NOISY_{}", "{}"),
        ("a/ground truth {}", "a/blurry{}", "{}"),
        ("GT/hall{}_low", "input/hall{}_low", "hall{}_low"),
        ("GT/high/{}", "input/high/{}", "{}"),
        ("GT/day/{}", "input/day/{}", "{}"),
        ("GT/s{}/01", "input/s{}/01", "s{}_01"),
        ("all/train/s{}/sharp/01", "all/train/s{}/blur/01", "s{}_01"),
        ("s{}/gt", "s{}/input", "s{}"),
    ],
)
def test_roles_are_detected_from_directory_or_file_names(gt_template, input_template, id_template, root):
    assert_builds_all_pairs(write_pairs(gt_template, input_template, root), id_template)


def test_files_are_not_paired_by_sort_order():
    source = write_pairs("GT/a{}", "input/b{}")
    with pytest.raises(UdcsitError, match="no input of the same name"):
        build(source)


def test_unpaired_file_outside_the_role_directories_is_ignored(source_files):
    save_frame(Path("source/low_light.npy"), PAIRS["1"][0])
    assert_builds_all_pairs("source")


def test_nested_copy_of_a_source_is_rejected(source_files):
    save_frame(Path("source/low_light.npy"), PAIRS["1"][0])
    shutil.copytree("source", "copy")
    shutil.move("copy", "source")
    with pytest.raises(UdcsitError, match="same name and role"):
        build("source")


def test_annotation_matches_a_nested_pair_by_id_or_path():
    source = write_pairs("GT/s{}/01", "input/s{}/01")
    write_lines(source / "labels.csv", "file,streak", "s1_01,1", "GT\\s2\\01.npy,0")
    expected = {"train/s1_01": True, "train/s2_01": False, "train/s3_01": None}
    assert read_stored_columns(build("source").output, "streak") == expected


def test_pair_list_uses_only_annotation_files_in_its_own_directory(tmp_path):
    make_source(tmp_path / "shots", PAIRS)
    (tmp_path / "other").mkdir()
    write_lines(tmp_path / "other/labels.csv", "id,Dataset,drop", "1,test,", "2,,yes")
    write_lines(tmp_path / "labels.csv", "id,Streak", "1,yes")
    pair_list = write_lines(tmp_path / "list.csv", "GT,input", "GT/1.npy,input/1.npy", "GT/2.npy,input/2.npy")
    summary = build(pair_list, tmp_path / "out")
    assert read_stored_columns(summary.output, "streak") == {"train/1": True, "train/2": None}
    assert f"read the annotation file {tmp_path / 'labels.csv'}" in summary.remarks


def test_one_error_lists_all_invalid_files():
    def truncate_file(path):
        path.write_bytes(b"")

    def write_fractional_values(path):
        gt, _ = make_pair(0, (40, 40))
        save_frame(path, gt + 0.5)

    make_source(Path("source"), range(1, 70), (40, 40))
    for corrupt_file in (truncate_file, write_fractional_values):
        for name in ("GT/2", "input/2", "input/9", "GT/66"):
            corrupt_file(Path(f"source/{name}.npy"))
        with pytest.raises(UdcsitError, match=r"^4 files cannot be used:\n.*GT/2.*\n.*GT/66.*\n.*input/2.*\n.*input/9"):
            build("source", align="none")


def test_google_drive_parts_are_read_in_any_order(drive_parts):
    assert_builds_all_pairs(drive_parts[::-1])


def test_missing_google_drive_part_is_rejected(drive_parts):
    with pytest.raises(UdcsitError, match="part 002 of this download is missing"):
        build(drive_parts[::2])


def test_nested_zip_is_rejected(drive_parts):
    outer_zip = write_zip("outer.zip", map(Path, drive_parts))
    with pytest.raises(UdcsitError, match="holds another archive"):
        build(outer_zip)


def test_roles_are_detected_from_zip_file_names(source_files):
    zip_names = [
        write_zip(f"{role}.zip", Path("source", role).iterdir(), lambda path: path.name) for role in ("GT", "input")
    ]
    assert_builds_all_pairs(zip_names)


@pytest.mark.parametrize("relative_offset", [0.4, 1], ids=["member", "end_record"])
def test_corrupt_zip_is_rejected(source_files, relative_offset):
    path = Path(write_zip("a.zip", source_files))
    content = bytearray(path.read_bytes())
    content[int(relative_offset * (len(content) - ZIP_END_RECORD_SIZE))] ^= 4
    path.write_bytes(content)
    with pytest.raises(UdcsitError, match=r"a\.zip: the archive is corrupt"):
        build("a.zip")


def test_zip_member_names_can_use_backslashes(source_files):
    assert_builds_all_pairs(write_zip("a.zip", source_files, format_with_backslashes))


@pytest.mark.parametrize("compress", [bytes, gzip.compress], ids=["uncompressed", "gzip"])
def test_concatenated_tars_with_mixed_path_separators_are_read_completely(source_files, compress):
    first_tar = encode_tar(source_files[:2])
    second_tar = encode_tar(source_files[2:], format_with_backslashes)
    Path("a.tar.gz").write_bytes(compress(first_tar) + compress(second_tar))
    assert_builds_all_pairs("a.tar.gz")


def test_truncated_or_corrupt_tar_is_rejected(source_files):
    content = encode_tar(source_files)
    header_offset = content.index(b"source/GT/3.npy")
    truncated = content[:header_offset]
    corrupt_header = content[:header_offset] + b"x" + content[header_offset + 1 :]
    zero_filled_variants = [
        content[:length].ljust(len(content), b"\0")
        for length in (header_offset, header_offset - 9999, len(content) - 30000)
    ]
    for invalid_content in (truncated, gzip.compress(truncated), corrupt_header, *zero_filled_variants):
        Path("a.tar").write_bytes(invalid_content)
        with pytest.raises(UdcsitError, match=r"a\.tar: the archive is (truncated|corrupt)"):
            build("a.tar")


def test_tar_sliced_at_a_member_header_is_read_in_any_order(source_files):
    content = encode_tar(source_files)
    header_offset = content.index(b"source/GT/3.npy")
    Path("a.tar.001").write_bytes(content[:header_offset])
    Path("a.tar.002").write_bytes(content[header_offset:])
    assert_builds_all_pairs(["a.tar.002", "a.tar.001"])


def test_gzip_with_a_flipped_bit_is_rejected():
    (path,), _ = make_download(Path("download"))
    content = path.read_bytes()
    for offset in range(100, len(content), len(content) // 25):
        corrupt_content = bytearray(content)
        corrupt_content[offset] ^= 1
        path.write_bytes(corrupt_content)
        with pytest.raises(UdcsitError, match=r"the archive is (corrupt|truncated)"):
            build(path)


@pytest.mark.parametrize("duplicate_name", ["UDC-SIT-2 (1).tar.gz", "UDC-SIT-2.tar(1).gz"])
def test_duplicate_download_of_a_slice_is_accepted_only_without_the_original(duplicate_name):
    slice_paths, pairs = make_download(Path("download"), slice_count=3)
    shutil.copy(slice_paths[1], f"download/{duplicate_name}")
    with pytest.raises(UdcsitError, match=r"\(1\).*: a duplicate download of UDC-SIT-2\.tar\.gz"):
        build("download")

    slice_paths[1].unlink()
    assert_contains_pairs(load_dataset(build("download").output), pairs)


def test_symlink_cycles_fifos_and_unrelated_tables_are_skipped(source_files):
    link_targets = [*(f"../d{index}" for index in range(12)), "..", "../..", "../GT"]
    for index in range(12):
        Path(f"source/d{index}").mkdir()
        for target in link_targets:
            Path(f"source/d{index}/link{abs(hash(target))}").symlink_to(target)
    os.mkfifo("source/log")
    Path("source/events.csv").write_text("time,value\n" + "1,2\n" * 9_000_000)
    Path("source/folds.csv").write_text("id,set\n1,fold 3\n")
    Path("source/blob.csv").write_text('"' + "x" * 200_000)
    assert_builds_all_pairs("source")


def test_broken_symlink_with_a_split_name_is_rejected(source_files):
    Path("source/test").symlink_to("/nowhere")
    with pytest.raises(UdcsitError, match="source/test: a broken symbolic link"):
        build("source")


def test_fifo_with_a_frame_name_is_rejected(source_files):
    os.mkfifo("source/GT/4.npy")
    with pytest.raises(UdcsitError, match=r"GT/4\.npy: a pipe"):
        build("source")


def test_file_truncated_during_the_build_is_rejected(source_files, monkeypatch):
    convert_chunks = npy._convert_chunks

    def truncate_and_convert(source_file, *arguments):
        source_file.path.write_bytes(b"")
        return convert_chunks(source_file, *arguments)

    monkeypatch.setattr(npy, "_convert_chunks", truncate_and_convert)
    with pytest.raises(UdcsitError, match=r"input/1\.npy: it changed during the build"):
        build("source", align="none", white_level=1023)


def test_sigint_stops_a_multiprocess_build_without_a_traceback():
    def restore_default_sigint():
        # A shell's background job inherits SIG_IGN.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pair = make_pair(0, (32, 32))
    make_source(Path("source"), {str(number): pair for number in range(900)})
    command = [sys.executable, "-m", "udcsit_builder", "build", "source", "--align", "none", "--workers", "2"]
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=restore_default_sigint
    )
    # Wait for the first shard checkpoint.
    while not list(Path("udcsit/.udcsit").glob("staged/*.receipt")) and process.poll() is None:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=60)
    assert process.returncode == 130
    assert "Traceback" not in stderr
    assert "run the same command" in stderr
