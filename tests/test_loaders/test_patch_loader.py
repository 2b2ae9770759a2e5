"""`patch_loader` and its sampler: batch contents, sampling order, selection, streams and option validation."""

import json
import os
from collections import Counter
from typing import NamedTuple

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from support.pairs import make_annotation_row, run_python
from udcsit_datasets import UdcsitError, filter_pairs, load_dataset
from udcsit_loaders import PatchDataset, RandomPatchSampler, evaluate, patch_loader
from udcsit_loaders.transforms import RandomDihedral, normalize

STREAM_OPTIONS = {"size": 32, "where": {"glare": True}, "transform": None}
# Arguments: the dataset directory and an output directory, in which each rank writes <rank>.json.
TWO_PROCESS_SCRIPT = """
import json
import sys
from pathlib import Path

import torch.distributed as dist
import torch.multiprocessing as mp

from udcsit_datasets import load_dataset
from udcsit_loaders import evaluate, patch_loader

dataset_directory, output_directory = sys.argv[1:]

def run_rank(rank):
    dist.init_process_group("gloo", init_method=f"file://{output_directory}/group", rank=rank, world_size=2)
    ds = load_dataset(dataset_directory, split="train")
    patches = [list(patch) for patch in patch_loader(ds, size=32).sampler]
    frame_ids = [pair_id for batch in patch_loader(ds.select(range(5)), size=None) for pair_id in batch["id"]]
    psnr_values = evaluate(None, ds.select(range(5))).per_pair["input"]["psnr"].tolist()
    Path(output_directory, f"{rank}.json").write_text(json.dumps([patches, frame_ids, psnr_values]))
    dist.destroy_process_group()

mp.start_processes(run_rank, nprocs=2, start_method="fork")
"""


class SampleSummary(NamedTuple):
    """The location of a sample and a hash of its input and GT pixels."""

    pair_id: str
    top: int
    left: int
    pixel_hash: int


def summarize_samples(batches):
    return [
        SampleSummary(pair_id, int(top), int(left), hash(lq.numpy().tobytes() + gt.numpy().tobytes()))
        for batch in batches
        for pair_id, top, left, lq, gt in zip(*(batch[key] for key in ("id", "top", "left", "lq", "gt")), strict=True)
    ]


def get_pair_ids(batches):
    return [pair_id for batch in batches for pair_id in batch["id"]]


def assert_cropped_from(batches, pairs):
    """Assert that each sample in `batches` is the normalized crop of its pair in `pairs` at the reported location."""
    for batch in batches:
        height, width = batch["lq"].shape[-2:]
        for index, (pair_id, top, left) in enumerate(zip(batch["id"], batch["top"], batch["left"], strict=True)):
            for key, frame in zip(("gt", "lq"), pairs[pair_id], strict=True):
                expected = frame[:, top : top + height, left : left + width] / np.float32(1023)
                np.testing.assert_array_equal(batch[key][index], expected, strict=True)


@pytest.fixture(scope="module")
def epoch_batches(train_split):
    """One epoch of 30×41 patches."""
    return list(patch_loader(train_split, size=(30, 41)))


def test_epoch_contains_one_crop_of_each_pair(small_dataset, epoch_batches):
    assert_cropped_from(epoch_batches, small_dataset.pairs)
    assert sorted(map(int, get_pair_ids(epoch_batches))) == list(range(1, 41))


def test_batch_contains_label_indices_of_its_pairs(epoch_batches):
    label_keys = ("environment", "time_of_day", "glare", "streak", "light_source")
    for batch in epoch_batches:
        for index, pair_id in enumerate(batch["id"]):
            _, _, environment, time_of_day, glare, _, streak, light_source = make_annotation_row(int(pair_id))
            label_indices = [batch[key][index] for key in label_keys]
            assert label_indices == [environment // 2, time_of_day - 1, glare, streak, light_source]


def test_coverage_is_mean_of_map_over_patch(train_split, epoch_batches):
    for batch in epoch_batches:
        for index, (pair_id, top, left) in enumerate(zip(batch["id"], batch["top"], batch["left"], strict=True)):
            row = train_split[int(pair_id) - 1]
            for map_name in ("flare", "glare", "shimmer", "streak", "saturated"):
                upsampled_map = np.kron(row[f"{map_name}_map"], np.ones((4, 4))) / 255
                expected = upsampled_map[top : top + 30, left : left + 41].mean()
                assert batch[f"{map_name}_cover"][index] == pytest.approx(expected, abs=1e-6)


def test_large_patches_are_read_correctly_with_several_threads(demo_directory, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    ds = load_dataset(demo_directory, split="test")
    assert_cropped_from(patch_loader(ds, size=256), {row["id"]: (row["gt"], row["lq"]) for row in ds})


def test_loader_accepts_datasets_derived_with_upstream_library(small_dataset, train_split):
    upstream_splits = datasets.load_dataset(str(small_dataset.directory))
    concatenated = datasets.concatenate_datasets([filter_pairs(train_split, glare=True), upstream_splits["test"]])
    shuffled = concatenated.shuffle(seed=0, keep_in_memory=True)
    filtered = upstream_splits["train"].filter(lambda streak: streak, input_columns="streak")
    for ds in (shuffled, filtered):
        batches = list(patch_loader(ds, size=32))
        assert_cropped_from(batches, small_dataset.pairs)
        assert set(get_pair_ids(batches)) == set(ds["id"])


def test_upstream_dataloader_yields_same_samples_as_patch_loader(train_split):
    dataset = PatchDataset(train_split)
    upstream_loader = DataLoader(dataset, batch_size=7, sampler=RandomPatchSampler(dataset, 32), num_workers=1)
    assert summarize_samples(upstream_loader) == summarize_samples(patch_loader(train_split, size=32))


def test_integer_index_returns_full_frame(train_split):
    dataset = PatchDataset(train_split)
    assert dataset[-1]["id"] == "40"
    assert dataset[0]["gt"].shape == (4, 96, 80)


@pytest.mark.parametrize(
    "worker_options",
    [
        {"num_workers": 1},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_workers_yield_same_samples_without_overwriting_retained_views(train_split, worker_options):
    options = {
        "size": 32,
        "batch_size": 4,
        "num_samples": 90,
        "focus": "flare",
        "uniform_share": 0.5,
        "transform": RandomDihedral(),
    }
    serial_loader = patch_loader(train_split, **options)
    parallel_loader = patch_loader(train_split, **options, **worker_options)
    expected_batches = []
    retained_views = []
    for epoch, size in enumerate((32, 32, 48)):
        serial_loader.sampler.set_epoch(epoch, size=size)
        parallel_loader.sampler.set_epoch(epoch, size=size)
        expected_batches += list(serial_loader)[::5]
        # Most batches are released, so that their memory is reused. Of the others, only a view is retained.
        retained_views += [batch["gt"][1:].numpy() for step, batch in enumerate(parallel_loader) if step % 5 == 0]
        assert summarize_samples(parallel_loader) == summarize_samples(serial_loader)

    for view, batch in zip(retained_views, expected_batches, strict=True):
        assert np.array_equal(view, batch["gt"][1:])
    assert not expected_batches[0]["gt"].equal(expected_batches[5]["gt"])
    assert expected_batches[-1]["gt"].shape[-1] == 48


@given(st.integers(0, 60), st.integers(1, 5), st.integers(1, 3))
def test_ranks_partition_one_order_from_any_start(train_split, start, rank_count, patches_per_frame):
    def sample_patches(start, **options):
        sampler = RandomPatchSampler(train_split, 16, patches_per_frame=patches_per_frame, **options)
        sampler.set_epoch(3, start=start)
        patches = list(sampler)
        assert len(sampler) == len(patches)
        return patches

    partitions = [
        sample_patches(start, num_samples=60, num_replicas=rank_count, rank=rank) for rank in range(rank_count)
    ]
    interleaved = [patch for step_patches in zip(*partitions, strict=True) for patch in step_patches]
    padding_count = len(interleaved) - (60 - start)
    assert 0 <= padding_count < rank_count
    assert interleaved == sample_patches(0, num_samples=70)[start : start + len(interleaved)]


def test_resuming_with_another_batch_size_yields_same_samples(train_split):
    original = patch_loader(train_split, size=32, batch_size=4, transform=RandomDihedral(), seed=5)
    resumed = patch_loader(train_split, size=32, batch_size=7, transform=RandomDihedral(), seed=5)
    original.sampler.set_epoch(2)
    resumed.sampler.set_epoch(2, start=12)
    assert summarize_samples(resumed) == summarize_samples(original)[12:]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_stateful_dataloader_resumes_exactly(train_split, num_workers):
    options = {"size": 32, "batch_size": 4, "loader_class": StatefulDataLoader, "num_workers": num_workers}
    original = patch_loader(train_split, **options)
    resumed = patch_loader(train_split, **options)
    original.sampler.set_epoch(4, size=24)
    iterator = iter(original)
    for _ in range(3):
        next(iterator)
    resumed.load_state_dict(original.state_dict())
    assert summarize_samples(resumed) == summarize_samples(iterator)

    original.sampler.set_epoch(5)
    resumed.sampler.set_epoch(5)
    assert summarize_samples(resumed) == summarize_samples(original)


def test_two_processes_partition_samples_and_score_each_pair_once(small_dataset, train_split, tmp_path):
    (tmp_path / "job.py").write_text(TWO_PROCESS_SCRIPT)
    run_python(tmp_path / "job.py", small_dataset.directory, tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    all_patches = [list(patch) for patch in patch_loader(train_split, size=32).sampler]
    expected_psnr_values = evaluate(None, train_split.select(range(5))).per_pair["input"]["psnr"].tolist()
    for rank in (0, 1):
        patches, frame_ids, psnr_values = json.loads((tmp_path / f"{rank}.json").read_text())
        assert patches == all_patches[rank::2]
        assert frame_ids == ["1", "2", "3", "4", "5"][rank::2]
        assert psnr_values == expected_psnr_values


def measure_group_fractions(ds, columns, **sampler_options):
    """Return the fraction of sampled patches for each combination of values in `columns`, in sorted order."""
    row_indices = [patch.row for patch in RandomPatchSampler(ds, 8, num_samples=6000, **sampler_options)]
    counts = Counter(zip(*(ds[column][:][row_indices].tolist() for column in columns), strict=True))
    return [counts[group] / 6000 for group in sorted(counts)]


def test_where_restricts_sampling_to_one_label_value(train_split):
    assert measure_group_fractions(train_split, ["time_of_day"], where={"time_of_day": "night"}) == [1]


@pytest.mark.parametrize(
    ("columns", "options", "expected_fractions"),
    [
        (["streak"], {"balance": "streak"}, [0.5, 0.5]),
        (["streak"], {"balance": "streak", "focus": "flare"}, [0.5, 0.5]),
        (["streak", "environment"], {"balance": ["streak", "environment"]}, [0.25] * 4),
        (["time_of_day"], {"balance": {"time_of_day": {"day": 1, "night": 4}}}, [0.2, 0.8]),
        (["id"], {"balance": [3, 1] + [0] * 38}, [0.75, 0.25]),
    ],
    ids=["one column", "with focus", "two columns", "weights by value", "weights by row"],
)
def test_balance_sets_group_fractions(train_split, columns, options, expected_fractions):
    assert measure_group_fractions(train_split, columns, **options) == pytest.approx(expected_fractions, abs=0.03)


@pytest.mark.parametrize(
    ("where", "expected_ids"),
    [
        ({"id": [3, "5"]}, {3, 5}),
        ({"id": torch.tensor([3, 5])}, {3, 5}),
        ({"id": lambda pair_id: int(pair_id) < 3}, {1, 2}),
        ({"time_of_day": lambda time: time != "night"}, {n for n in range(1, 41) if n % 3 != 2}),
        ({"time_of_day": lambda time: time is not None}, set(range(1, 41))),
    ],
)
def test_where_selects_by_id_and_by_predicate(train_split, where, expected_ids):
    assert set(map(int, get_pair_ids(patch_loader(train_split, size=8, where=where)))) == expected_ids


@pytest.fixture(scope="module")
def split_with_custom_columns(train_split):
    """The train split with a string column, "lens", and an integer column, "iso", which is null for pair 1."""
    return train_split.add_column("lens", ["wide"] * 4 + ["tele"] * 36).add_column("iso", [None, *range(39)])


def test_custom_columns_work_in_where_balance_and_columns(split_with_custom_columns):
    options = {"balance": "lens", "where": {"iso": lambda iso: iso < 9}, "columns": ["lens", "iso", "shift"]}
    (batch,) = patch_loader(split_with_custom_columns, size=8, batch_size=600, num_samples=600, **options)
    assert batch["lens"].count("wide") == pytest.approx(300, abs=40)
    assert batch["shift"].shape == (600, 2)
    assert batch["iso"].tolist() == [int(pair_id) - 2 for pair_id in batch["id"]]
    assert set(batch["iso"].tolist()) == set(range(9))


def test_null_in_numeric_column_becomes_nan(split_with_custom_columns):
    (batch,) = patch_loader(split_with_custom_columns, size=8, num_samples=16, where={"id": "1"}, columns="iso")
    assert batch["iso"].isnan().all()


def test_uniform_sampling_reaches_every_position(train_split):
    sampler = RandomPatchSampler(train_split, (90, 75), num_samples=2000, patches_per_frame=4)
    assert len({(patch.top, patch.left) for patch in sampler}) == 7 * 6


def test_consecutive_patches_of_one_frame_have_same_top(train_split):
    patches = list(RandomPatchSampler(train_split, (90, 75), num_samples=2000, patches_per_frame=4))
    for start in range(0, 2000, 4):
        assert len({(patch.row, patch.top) for patch in patches[start : start + 4]}) == 1


def compute_reference_flare_mask(raw_gt, raw_lq):
    """Return a mask of the 8×8 blocks where the input is brighter than the exposure-matched GT."""
    gt, lq = (frame.mean(0)[:440, :312].reshape(55, 8, 39, 8).mean((1, 3)) / 1023 for frame in (raw_gt, raw_lq))
    return np.kron(lq - np.median(lq / gt) * gt > 0.1, np.ones((8, 8)))


def test_focus_samples_real_flare_at_diverse_locations(real_split, previews):
    flare_masks = {pair_id: compute_reference_flare_mask(gt, lq) for pair_id, gt, lq in previews}

    def contains_flare(sample):
        return flare_masks[sample.pair_id][sample.top : sample.top + 64, sample.left : sample.left + 64].mean() > 0.1

    flare_fractions = {}
    median_streak_coverages = {}
    for focus in (None, "flare", "streak"):
        batches = list(patch_loader(real_split, size=64, num_samples=1000, where={"streak": True}, focus=focus))
        samples = summarize_samples(batches)
        assert len(set(samples)) > 950
        assert len({sample.pair_id for sample in samples}) >= 20
        flare_fractions[focus] = np.mean([contains_flare(sample) for sample in samples])
        median_streak_coverages[focus] = np.median(torch.cat([batch["streak_cover"] for batch in batches]).numpy())
    assert flare_fractions[None] < 0.2
    assert flare_fractions["flare"] > 0.9
    assert median_streak_coverages["streak"] > 0.03


def test_stride_yields_grid_in_row_major_order(small_dataset, train_split):
    batches = list(patch_loader(train_split, size=64, stride=32, where={"streak": True}))
    locations = [(sample.pair_id, sample.top, sample.left) for sample in summarize_samples(batches)]
    assert locations[:5] == [("4", 0, 0), ("4", 0, 16), ("4", 32, 0), ("4", 32, 16), ("8", 0, 0)]
    assert_cropped_from(batches, small_dataset.pairs)


def test_size_none_yields_full_frames_in_order(small_dataset, train_split):
    batches = list(patch_loader(train_split, size=None, batch_size=9))
    assert get_pair_ids(batches) == list(train_split["id"])
    assert batches[0]["lq"].shape == (9, 4, 96, 80)
    assert_cropped_from(batches, small_dataset.pairs)


@pytest.mark.parametrize("transform", [None, RandomDihedral()])
def test_normalized_raw_batch_equals_default_batch(train_split, transform):
    raw_batch = next(iter(patch_loader(train_split, size=32, raw=True, transform=transform)))
    default_batch = next(iter(patch_loader(train_split, size=32, raw=False, transform=transform)))
    assert raw_batch["lq"].dtype == torch.uint16
    assert normalize(raw_batch)["lq"].equal(default_batch["lq"])


@pytest.fixture(scope="module", params=[load_dataset, datasets.load_dataset], ids=["udcsit", "upstream"])
def train_stream(small_dataset, request):
    return request.param(str(small_dataset.directory), split="train", streaming=True)


@pytest.fixture(scope="module")
def stream_batches(train_stream):
    """One epoch of `train_stream` under `STREAM_OPTIONS`, read by two workers."""
    return list(patch_loader(train_stream, num_workers=2, **STREAM_OPTIONS))


def test_stream_yields_eight_crops_of_each_selected_pair(small_dataset, stream_batches):
    assert_cropped_from(stream_batches, small_dataset.pairs)
    assert Counter(get_pair_ids(stream_batches)) == {str(n): 8 for n in range(1, 41, 2)}
    assert len(set(summarize_samples(stream_batches))) > 155


def test_ranks_resume_their_partitions_of_stream(train_stream, stream_batches):
    all_samples = summarize_samples(stream_batches)
    for rank in range(3):
        loader = patch_loader(train_stream, num_replicas=3, rank=rank, **STREAM_OPTIONS)
        loader.sampler.set_epoch(0, start=50)
        assert summarize_samples(loader) == all_samples[50 + rank : 158 : 3]


def test_stream_follows_balance_weights(train_stream):
    loader = patch_loader(train_stream, size=32, num_samples=640, balance={"streak": {True: 3, False: 1}})
    assert torch.cat([batch["streak"] for batch in loader]).float().mean() == pytest.approx(0.75, abs=0.05)


def test_focused_stream_yields_num_samples_from_pairs_with_flare(train_stream):
    loader = patch_loader(train_stream, num_samples=400, focus="flare", **STREAM_OPTIONS)
    loader.sampler.set_epoch(1)
    assert len(loader) == 25
    # Odd ids have the glare label, and multiples of 3 have flare.
    assert {int(pair_id) % 6 for pair_id in get_pair_ids(loader)} == {3}


def test_stream_yields_full_frames_in_order(train_stream):
    assert get_pair_ids(patch_loader(train_stream, size=None)) == [str(n) for n in range(1, 41)]


def test_augmentation_of_streamed_grid_depends_on_seed_and_epoch(small_dataset):
    stream = load_dataset(small_dataset.directory, split="test", streaming=True)
    options = {"size": 32, "stride": 32, "transform": RandomDihedral()}
    loader = patch_loader(stream, **options)
    first_epoch = summarize_samples(loader)
    assert summarize_samples(patch_loader(stream, **options)) == first_epoch
    assert summarize_samples(patch_loader(stream, seed=1, **options)) != first_epoch
    assert summarize_samples(loader) != first_epoch


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": {"shimmer": False}}, r"selects no pairs.*shimmer: True \(40 pairs\)"),
        ({"where": {"streaks": True}}, "glare, shimmer, streak"),
        ({"where": {"light_source": "sun"}}, "none, natural, artificial, both"),
        ({"where": {"environment": 1}}, "ambiguous.*'indoor', 'outdoor'"),
        ({"split": "train"}, "pass a path, or omit split"),
        ({"balance": "flare"}, "glare, shimmer, streak"),
        ({"balance": [1, 2]}, "40 pairs"),
        ({"focus": "halo"}, "flare, glare, shimmer, streak, uniform"),
        ({"focus": {"glare": -1}}, "numbers of 0 or more"),
        ({"focus": ["glare"]}, "pass a flare type, or weights"),
        ({"balance": {"streak": 3}}, "weights such as"),
        ({"balance": {True: 3, False: 1}}, "weights such as"),
        ({"balance": True}, "weights such as"),
        ({"balance": {"id": {"one": 1}}}, "names 'one'"),
        ({"columns": ["confidance"]}, "confidence"),
        ({"where": {"shift": 1}}, "several values"),
        ({"focus": "flare", "where": {"time_of_day": "day"}}, "no selected pair has any"),
        ({"patch_size": 64}, "did you mean 'size'"),
        ({"workers": 2}, "did you mean 'num_workers'"),
        ({"where": {"time_of_day": lambda time: time != 2}}, "compares with a number.*'night'"),
        ({"where": {"time_of_day": lambda time: time not in {3}}}, "compares with a number"),
        ({"where": {"light_source": lambda light: light > 0}}, "compares with a number"),
        ({"where": {"id": lambda pair_id: pair_id != 7}}, "compares with a number"),
        ({"size": 81}, "96×80; choose from 1 to 80"),
        ({"num_replicas": 2, "rank": 2}, "0 to 1"),
        ({"size": None, "focus": "flare"}, "full frames"),
    ],
)
def test_invalid_options_raise_at_construction_with_valid_choices(train_split, options, message):
    with pytest.raises(UdcsitError, match=message):
        patch_loader(train_split, **{"size": 32, **options})
