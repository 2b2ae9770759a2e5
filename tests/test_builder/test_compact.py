"""Tests of compact (Blosc2-compressed) frames, and of their equivalence to plain arrays."""

import re
import shutil

import blosc2
import datasets
import numpy as np
import pyarrow as pa
import pytest
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from support.downloads import make_feng_s
from support.pairs import assert_contains_pairs, make_download, make_source, read_directory, run_python
from udcsit_builder import build, publish
from udcsit_builder.sources.archives.spools import SpoolManager
from udcsit_datasets import UdcsitError, comparison_splits, load_dataset
from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.io.compression import CompactFrame, compress_frame
from udcsit_datasets.io.pair_table import PairTable
from udcsit_loaders import evaluate, patch_loader
from udcsit_loaders.transforms import RandomDihedral


@pytest.fixture(scope="module")
def compact_directory(small_dataset, tmp_path_factory):
    """The compact form of `small_dataset`."""
    output_directory = tmp_path_factory.mktemp("compact") / "udcsit"
    return build(small_dataset.source, output_directory, align="none", compact=True).output


@pytest.fixture(scope="module")
def directories_by_form(small_dataset, compact_directory):
    return {"plain": small_dataset.directory, "compact": compact_directory}


@pytest.fixture(scope="module")
def compact_split(compact_directory):
    """The validation split, whose first row is `first_pair`."""
    return load_dataset(compact_directory)["validation"]


@pytest.fixture(scope="module")
def compact_stream(compact_directory):
    return load_dataset(compact_directory, split="validation", streaming=True)


@pytest.fixture(scope="module")
def first_pair(small_dataset):
    """The (gt, lq) of the first row of the validation split."""
    return small_dataset.pairs["41"]


@pytest.fixture(scope="module")
def saved_directory(compact_directory, tmp_path_factory):
    """The compact test split, written by `save_to_disk`."""
    directory = tmp_path_factory.mktemp("save-to-disk") / "saved"
    load_dataset(compact_directory, split="test").save_to_disk(directory)
    return directory


@given(
    st.tuples(st.sampled_from([1, 3, 4]), st.integers(1, 150), st.integers(1, 150)),
    st.sampled_from(["uint8", "uint16", "float32"]),
    st.sampled_from([0, 3, 255]),
    st.lists(st.integers(0, 150), min_size=4, max_size=4),
)
def test_compression_is_lossless_for_any_window(shape, dtype, max_value, window_bounds):
    frame = (np.random.default_rng(0).random(shape) * max_value).astype(dtype)
    frame[:, :64, :64] = 0
    compressed = compress_frame(frame)
    top, bottom, left, right = window_bounds
    window = np.s_[..., top:bottom, left:right]
    np.testing.assert_array_equal(CompactFrame(compressed)[window], frame[window], strict=True)
    np.testing.assert_array_equal(blosc2.ndarray_from_cframe(compressed["blosc2"])[:], frame, strict=True)


@given(st.sampled_from(["blosc2", "blocks"]), st.integers(0, 10**6), st.integers(0, 7))
def test_flipped_bit_raises_or_does_not_change_the_frame(field_name, offset, bit_index):
    frame = np.random.default_rng(0).integers(0, 9, (4, 70, 70), np.uint16)
    compressed = compress_frame(frame)
    content = bytearray(compressed[field_name])
    content[offset % len(content)] ^= 1 << bit_index
    try:
        decompressed = np.asarray(CompactFrame(compressed | {field_name: content}))
    except UdcsitError:
        return
    assert (decompressed == frame).all()


@pytest.mark.parametrize(
    "incorrect_fields",
    [{"shape": [4, 69, 70]}, {"shape": [4, 2**20, 2**20]}, {"shape": [4, -70, 70]}, {"dtype": "float16"}],
)
def test_incorrect_shape_or_dtype_is_rejected(incorrect_fields):
    compressed = compress_frame(np.ones((4, 70, 70), np.uint16))
    with pytest.raises(UdcsitError, match="corrupt shard"):
        np.asarray(CompactFrame(compressed | incorrect_fields))


def test_block_of_incorrect_size_is_rejected_despite_valid_checksum():
    chunk = blosc2.compress2(np.ones(10**6, np.uint16))
    checksum_seed = xxhash.xxh32_intdigest(b"(4, 8, 8)uint16")
    checksum = xxhash.xxh3_64_intdigest(chunk, checksum_seed)
    block_table = np.array([(0, len(chunk), checksum)], "<u4,<u4,<u8").tobytes()
    with pytest.raises(UdcsitError, match="wrong size"):
        np.asarray(CompactFrame({"shape": [4, 8, 8], "dtype": "uint16", "blocks": block_table, "blosc2": chunk}))


def test_frame_with_incompressible_zero_and_constant_blocks_is_decompressed():
    frame = np.random.default_rng(0).integers(0, 9, (4, 128, 320), np.uint16)
    frame[:, :64, 64:192] = np.random.default_rng(1).integers(0, 2**16, (4, 64, 128))
    frame[:, 64:, 64:128] = 0
    frame[:, 64:, 192:256] = 1023
    assert (np.asarray(CompactFrame(compress_frame(frame))) == frame).all()


def test_compact_dataset_contains_the_source_pairs(small_dataset, compact_directory):
    assert_contains_pairs(load_dataset(compact_directory), small_dataset.pairs)


def test_row_column_slice_and_stream_access_decompress_frames(compact_split, compact_stream, first_pair):
    _, lq = first_pair
    np.testing.assert_array_equal(compact_split[0]["lq"], lq, strict=True)
    np.testing.assert_array_equal(compact_split["lq"][0], lq, strict=True)
    np.testing.assert_array_equal(compact_split[:2]["lq"][0], lq, strict=True)
    np.testing.assert_array_equal(next(iter(compact_stream))["lq"], lq, strict=True)


def test_concatenated_splits_decompress_frames(compact_directory, first_pair):
    _, lq = first_pair
    assert (load_dataset(compact_directory, split="validation+test")[0]["lq"] == lq).all()


def test_flattened_selection_decompresses_frames(compact_split, first_pair):
    _, lq = first_pair
    assert (compact_split.select([0, 2]).flatten_indices()[0]["lq"] == lq).all()


@pytest.mark.parametrize("format_name", ["torch", None])
def test_other_formats_decompress_frames(compact_split, first_pair, format_name):
    gt, _ = first_pair
    assert (np.asarray(compact_split.with_format(format_name)[0]["gt"]) == gt).all()


def test_map_and_filter_read_and_preserve_frames(compact_split, first_pair):
    gt, lq = first_pair
    mapped_split = compact_split.map(lambda row: {"peak": row["lq"].max()}).filter(lambda row: row["id"] == "41")
    assert mapped_split[0]["peak"] == lq.max()
    assert (mapped_split[0]["gt"] == gt).all()


def test_map_can_replace_a_frame(compact_split, first_pair):
    _, lq = first_pair
    mapped_split = compact_split.map(lambda row: {"lq": row["lq"] // 2})
    assert (mapped_split[0]["lq"] == lq // 2).all()


def test_shuffled_and_filtered_stream_decompresses_frames(compact_stream, first_pair):
    gt, _ = first_pair
    filtered_stream = compact_stream.shuffle(seed=0).filter(lambda row: row["id"] == "41")
    assert (next(iter(filtered_stream))["gt"] == gt).all()


def test_pixel_hashes_are_equal_in_both_forms(small_dataset, compact_split):
    plain_split = load_dataset(small_dataset.directory, split="validation")
    assert list(compact_split["pixel_hash"]) == list(plain_split["pixel_hash"])


@pytest.mark.parametrize(
    ("streaming", "options"),
    [(False, {}), (False, {"num_workers": 1, "transform": RandomDihedral(), "maps": True}), (True, {"raw": True})],
)
def test_batches_are_equal_in_both_forms(directories_by_form, streaming, options):
    plain_loader, compact_loader = (
        patch_loader(load_dataset(directory, split="train", streaming=streaming), size=40, num_samples=32, **options)
        for directory in directories_by_form.values()
    )
    batch_pairs = list(zip(plain_loader, compact_loader, strict=True))
    assert batch_pairs
    for plain_batch, compact_batch in batch_pairs:
        for key in ("lq", "gt", "top", "streak"):
            assert torch.equal(compact_batch[key], plain_batch[key]), key


def test_scores_are_equal_in_both_forms(small_dataset, compact_directory):
    expected_scores = evaluate(None, small_dataset.directory).summary["input"]["All"]
    assert evaluate(None, compact_directory).summary["input"]["All"] == expected_scores


@pytest.mark.parametrize("form", ["plain", "compact"])
@pytest.mark.parametrize("command_line", ["report -o report.html", "audit", "verify"])
def test_command_accepts_both_forms(directories_by_form, run_udcsit, command_line, form):
    command, *arguments = command_line.split()
    exit_status, _ = run_udcsit(command, directories_by_form[form], *arguments)
    assert exit_status == 0


def test_exported_arrays_are_equal_in_both_forms(directories_by_form, run_udcsit, tmp_path):
    npy_files = {}
    for form, directory in directories_by_form.items():
        exit_status, _ = run_udcsit("export", directory, "-o", form)
        assert exit_status == 0
        exported_files = read_directory(tmp_path / form)
        npy_files[form] = {name: content for name, content in exported_files.items() if name.endswith(".npy")}
    assert len(npy_files["plain"]) == 96
    assert npy_files["compact"] == npy_files["plain"]


def test_twins_are_equal_in_both_forms(directories_by_form, run_udcsit, tmp_path):
    pixel_hashes = {}
    for form, directory in directories_by_form.items():
        exit_status, _ = run_udcsit("simulate", directory, "-o", f"{form}-twin")
        assert exit_status == 0
        pixel_hashes[form] = list(load_dataset(tmp_path / f"{form}-twin", split="test")["pixel_hash"])
    assert pixel_hashes["compact"] == pixel_hashes["plain"]


def test_diff_reports_no_changed_pixels_between_forms(small_dataset, compact_directory, run_udcsit):
    _, stdout = run_udcsit("diff", small_dataset.directory, compact_directory)
    assert "0 changed pixels" in stdout


def test_info_reports_compact_form(compact_directory, run_udcsit):
    _, stdout = run_udcsit("info", compact_directory)
    assert "(compact)" in stdout


def read_revision_id(directory):
    return Manifest.from_directory(directory).revision


def test_build_converts_between_forms_and_rebuild_keeps_the_form(
    small_dataset, compact_directory, run_udcsit, tmp_path
):
    output_directory = tmp_path / "udcsit"
    _, stdout = run_udcsit("build", small_dataset.directory, "--compact")
    assert "frames stored compact" in stdout
    assert read_revision_id(output_directory) == read_revision_id(compact_directory)
    assert build(small_dataset.source, output_directory).shards_written == 0
    _, stdout = run_udcsit("build", output_directory, "--no-compact")
    assert "as plain arrays" in stdout
    assert read_revision_id(output_directory) == read_revision_id(small_dataset.directory)


def test_card_example_decompresses_rows_from_upstream_loaders(small_dataset, compact_directory, saved_directory):
    card = (compact_directory / "README.md").read_text()
    decompression_statement = re.search(r"^lq = blosc2.*$", card, re.MULTILINE)[0]
    code = f"""
import blosc2, datasets
built_split = datasets.load_dataset({str(compact_directory)!r}, split="test")
saved_split = datasets.load_from_disk({str(saved_directory)!r})
for ds in (built_split, saved_split):
    row = ds[0]
    {decompression_statement}
    print(row["id"], lq.sum(), len(row["streak_map"]))
"""
    _, lq = small_dataset.pairs["47"]
    assert run_python("-c", code).splitlines() == [f"47 {lq.sum()} 24"] * 2


def test_build_accepts_saved_compact_split_as_source(small_dataset, saved_directory, tmp_path):
    ds = load_dataset(build(saved_directory, tmp_path / "out").output)
    split = next(iter(ds.values()))
    _, lq = small_dataset.pairs["47"]
    assert (split[0]["lq"] == lq).all()


def test_load_from_disk_opens_compact_dataset(compact_directory):
    assert len(datasets.load_from_disk(compact_directory)["train"]) == 40


@pytest.mark.parametrize(
    "read_frames",
    [
        lambda directory: list(load_dataset(directory, split="test")),
        lambda directory: list(load_dataset(directory, split="test", streaming=True)),
        lambda directory: list(patch_loader(directory, split="test", size=80, num_workers=1)),
        lambda directory: build(directory, directory.parent / "plain", compact=False),
    ],
    ids=["load_dataset", "streaming", "patch_loader", "build"],
)
def test_corrupt_block_error_names_the_shard(compact_directory, tmp_path, read_frames):
    directory = shutil.copytree(compact_directory, tmp_path / "udcsit")
    (shard_path,) = directory.glob("test/*.arrow")
    content = bytearray(shard_path.read_bytes())
    content[content.rindex(b"b2frame") + 900] ^= 1
    shard_path.write_bytes(content)
    with pytest.raises(UdcsitError, match=f"{shard_path.name}: corrupt shard"):
        read_frames(directory)


def test_splits_with_different_frame_sizes_load_from_the_hub(tmp_path, hub):
    pairs = make_source(tmp_path / "source" / "train", [1, 2])
    pairs |= make_source(tmp_path / "source" / "test", [3], size=(70, 130))
    directory = build(tmp_path / "source", tmp_path / "udcsit", align="none", compact=True).output
    publish(directory, "lab/compact", tag="v1")
    assert_contains_pairs(load_dataset("lab/compact", revision="v1"), pairs)
    stream = load_dataset("lab/compact", split="test", streaming=True)
    gt, _ = pairs["3"]
    assert (next(iter(stream))["gt"] == gt).all()


def test_read_window_retains_no_memory(compact_directory):
    pair_table = PairTable.from_dataset(load_dataset(compact_directory, split="train"))
    initial_bytes = pa.total_allocated_bytes()
    for row_index in range(len(pair_table)):
        pair_table.read_window("gt", row_index, 0, 0, 8, 8)
    assert pa.total_allocated_bytes() - initial_bytes < 10_000


@pytest.mark.parametrize("options", [{}, {"crop": (64, 48), "align": "none"}])
def test_compact_build_compresses_the_spool_without_changing_the_dataset(tmp_path, monkeypatch, options):
    make_download(tmp_path / "download")
    spool_sizes = []
    release_pair = SpoolManager.release_pair

    def record_size_and_release(manager, pair):
        spool_sizes.append(manager.measure_disk_usage())
        return release_pair(manager, pair)

    with monkeypatch.context() as patch:
        patch.setattr(SpoolManager, "release_pair", record_size_and_release)
        manifest = build(tmp_path / "download", tmp_path / "direct", compact=True, workers=1, **options).manifest
    uncompressed_size = 16 * 4 * 96 * 80 * 2  # 16 uint16 frames of shape (4, 96, 80).
    assert max(spool_sizes) < 0.7 * uncompressed_size
    plain_directory = build(tmp_path / "download", tmp_path / "plain", **options).output
    assert build(plain_directory, tmp_path / "converted", compact=True).manifest == manifest


def test_comparison_splits_are_equal_in_both_forms(small_dataset, compact_directory, tmp_path):
    make_feng_s(tmp_path / "feng")
    plain_feng_directory = build(tmp_path / "feng", tmp_path / "plain").output
    compact_feng_directory = build(tmp_path / "feng", tmp_path / "compact", compact=True).output
    plain_datasets = comparison_splits(small_dataset.directory, plain_feng_directory)
    compact_datasets = comparison_splits(compact_directory, compact_feng_directory)
    for dataset_name in ("udcsit", "feng_s"):
        plain_ds = plain_datasets[dataset_name]["train"]
        compact_ds = compact_datasets[dataset_name]["train"]
        np.testing.assert_array_equal(compact_ds[1]["lq"], plain_ds[1]["lq"], strict=True)
        plain_batch = next(iter(patch_loader(plain_ds, size=16)))
        compact_batch = next(iter(patch_loader(compact_ds, size=16)))
        assert torch.equal(compact_batch["gt"], plain_batch["gt"])
