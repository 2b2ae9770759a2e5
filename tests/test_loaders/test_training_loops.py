"""The loader in existing training loops, distributed launchers and repositories."""

import gc
import itertools
import json
import multiprocessing
import os
import pickle
import socket
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from support.pairs import make_pair, make_source, run_python
from udcsit_builder import build
from udcsit_datasets import load_dataset
from udcsit_loaders import PatchDataset, RandomPatchSampler, patch_loader
from udcsit_loaders.basicsr import UdcsitDataset

DISTRIBUTED_JOB = Path(__file__).parents[1] / "support/distributed_job.py"
# Runs in a directory that has its own `datasets` package. Argument: the dataset directory.
SHADOWED_DATASETS_SCRIPT = """
import json
import sys

from torchvision.transforms import v2

from udcsit_datasets import load_dataset
from udcsit_loaders import evaluate, patch_loader

directory = sys.argv[1]
batch = next(iter(patch_loader(directory, split="test", size=None, transform=v2.Identity(), num_workers=1)))
result = {
    "gt_sum": round(float(batch["gt"].double().sum()) * 1023),
    "scored_ids": evaluate(None, directory).ids,
    "is_datasets_imported": "datasets" in sys.modules,
}
try:
    load_dataset(directory)
except ValueError as error:
    result["load_error"] = str(error)
print(json.dumps(result))
"""


def get_locations(batches):
    """Return [id, top, left] for each patch in `batches`."""
    return [
        list(location)
        for batch in batches
        for location in zip(batch["id"], batch["top"].tolist(), batch["left"].tolist(), strict=True)
    ]


def sample_epochs(ds, epoch_count, **options):
    """Return the patch locations of the first `epoch_count` epochs, selecting each epoch with `set_epoch`."""
    loader = patch_loader(ds, **options)
    epochs = []
    for epoch in range(epoch_count):
        loader.sampler.set_epoch(epoch)
        epochs.append(get_locations(loader))
    return epochs


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize(("framework", "scenario_count"), [("accelerate", 6), ("lightning", 4)])
def test_two_processes_receive_each_patch_and_frame_once(small_dataset, tmp_path, framework, scenario_count):
    if framework == "accelerate":
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
        launcher += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    else:
        launcher = []  # Lightning starts its second process itself.
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    run_python(*launcher, DISTRIBUTED_JOB, framework, small_dataset.directory, tmp_path, env=environment, cwd=tmp_path)

    expected_epochs = sample_epochs(small_dataset.directory, 2, size=16, num_samples=64)
    result_paths = list(tmp_path.glob("*.json"))
    assert len(result_paths) == 2 * scenario_count
    for path in result_paths:
        rank = int(path.stem[-1])
        frame_count = 9 if "9 frames" in path.name else 12
        all_frame_ids = [str(n) for n in range(1, frame_count + 1)]
        epochs, frame_ids = json.loads(path.read_text())
        assert epochs == [epoch[rank::2] for epoch in expected_epochs], path.name
        assert frame_ids == all_frame_ids[rank::2], path.name


@pytest.mark.parametrize("worker_options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}])
def test_each_pass_starts_next_epoch_unless_set_epoch_was_called(train_split, worker_options):
    expected_epochs = sample_epochs(train_split, 4, size=16)
    assert expected_epochs[0][:10] != expected_epochs[1][:10]
    loader = patch_loader(train_split, size=16, batch_size=10, **worker_options)
    iter(loader)  # An iterator that is never advanced does not count as a pass.
    assert get_locations(itertools.islice(loader, 1)) == expected_epochs[0][:10]
    assert get_locations(loader) == expected_epochs[1]
    assert get_locations(itertools.islice(loader, len(loader))) == expected_epochs[2]
    assert get_locations(loader) == expected_epochs[3]

    loader.sampler.set_epoch(0, start=30)
    assert get_locations(loader) == expected_epochs[0][30:]
    assert get_locations(loader) == expected_epochs[1]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("loader_class", [DataLoader, StatefulDataLoader])
def test_interrupted_pass_advances_epoch_with_any_loader_class(train_split, loader_class, num_workers):
    loader = patch_loader(train_split, size=16, batch_size=2, loader_class=loader_class, num_workers=num_workers)
    passes = [get_locations(itertools.islice(loader, 2)) for _ in range(3)]
    assert passes == [epoch[:4] for epoch in sample_epochs(train_split, 3, size=16)]


@pytest.mark.parametrize("num_workers", [0, 1])
def test_fixed_step_loop_advances_epoch_with_drop_last(train_split, num_workers):
    options = {"size": 16, "batch_size": 16, "drop_last": True}
    loader = patch_loader(train_split, num_workers=num_workers, **options)
    reference_loader = patch_loader(train_split, num_workers=0, **options)
    loader.sampler.set_epoch(0, start=20)
    reference_loader.sampler.set_epoch(0, start=20)

    epochs = [[batch["id"] for batch in itertools.islice(loader, step_count)] for step_count in (1, 2, 2)]
    assert epochs == [[batch["id"] for batch in reference_loader] for _ in range(3)]
    assert epochs[1] != epochs[2]
    assert list(map(len, epochs)) == [1, 2, 2]
    assert loader.sampler.epoch == 2


def test_set_epoch_during_pass_applies_to_next_pass(train_split):
    loader = patch_loader(train_split, size=16)
    for _ in loader:
        loader.sampler.set_epoch(2)
    assert get_locations(loader) == sample_epochs(train_split, 3, size=16)[2]


def test_state_saved_after_pass_resumes_at_next_epoch(train_split):
    original = patch_loader(train_split, size=16, loader_class=StatefulDataLoader)
    resumed = patch_loader(train_split, size=16, loader_class=StatefulDataLoader)
    list(original)
    resumed.load_state_dict(original.state_dict())
    expected = sample_epochs(train_split, 2, size=16)[1]
    assert get_locations(resumed) == expected
    assert get_locations(original) == expected


def test_loader_is_pickled_without_pixels(small_dataset, train_split):
    for ds in (train_split, small_dataset.directory):
        loader = patch_loader(ds, size=16, focus="flare")
        pickled = pickle.dumps(loader)
        assert len(pickled) < 200_000
        assert get_locations(pickle.loads(pickled)) == get_locations(loader)


def test_sampler_accepts_dataset_directory(small_dataset, train_split):
    assert list(RandomPatchSampler(small_dataset.directory, 16)) == list(RandomPatchSampler(train_split, 16))


@pytest.fixture(scope="module")
def shadowed_datasets_result(small_dataset, tmp_path_factory):
    """The output of `SHADOWED_DATASETS_SCRIPT`."""
    repository = tmp_path_factory.mktemp("repository")
    (repository / "datasets").mkdir()
    (repository / "datasets/__init__.py").write_text("from torch.utils.data import Dataset")
    return json.loads(run_python("-c", SHADOWED_DATASETS_SCRIPT, small_dataset.directory, cwd=repository))


def test_loader_and_evaluate_work_when_datasets_is_shadowed(small_dataset, shadowed_datasets_result):
    expected_sum = sum(int(small_dataset.pairs[pair_id][0].sum()) for pair_id in ("47", "48"))
    assert shadowed_datasets_result["gt_sum"] == expected_sum
    assert shadowed_datasets_result["scored_ids"] == [str(n) for n in range(41, 47)]
    assert not shadowed_datasets_result["is_datasets_imported"]


def test_load_dataset_reports_shadowed_datasets_package(shadowed_datasets_result):
    assert "datasets shadows Hugging Face's" in shadowed_datasets_result["load_error"]


class DoublingDataset(PatchDataset):
    def __getitem__(self, index):
        return super().__getitem__(index) | {"doubled": 2 * super().__getitem__(index)["lq"]}


def collate_and_modify_batch(samples):
    batch = PatchDataset.collate(samples)
    batch["doubled"] = 2 * batch["lq"]
    batch["gt"] = batch["gt"].flip(0)
    return batch


def collate_and_copy_batch(samples):
    batch = PatchDataset.collate(samples)
    return {**batch, "doubled": 2 * batch["lq"]}


def modify_samples_and_collate(samples):
    for sample in samples:
        sample["doubled"] = 2 * sample["lq"]
    return PatchDataset.collate(samples)


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize(
    ("create_dataset", "collate"),
    [
        pytest.param(DoublingDataset, None, id="subclass, default collate"),
        pytest.param(DoublingDataset, PatchDataset.collate, id="subclass"),
        pytest.param(lambda ds: ConcatDataset([PatchDataset(ds)]), collate_and_modify_batch, id="concatenation"),
        pytest.param(PatchDataset, collate_and_modify_batch, id="modified batch"),
        pytest.param(PatchDataset, collate_and_copy_batch, id="copied batch"),
        pytest.param(PatchDataset, modify_samples_and_collate, id="modified samples"),
    ],
)
def test_custom_dataset_or_collate_function_changes_batches(
    small_dataset, train_split, create_dataset, collate, num_workers
):
    reference_dataset = PatchDataset(train_split)
    expected_lq = torch.stack([reference_dataset[index]["lq"] for index in range(40)])
    batches = list(DataLoader(create_dataset(train_split), batch_size=4, collate_fn=collate, num_workers=num_workers))
    assert torch.cat([batch["doubled"] for batch in batches]).equal(2 * expected_lq)
    assert torch.cat([batch["lq"] for batch in batches]).equal(expected_lq)
    first_pair_index = -1 if collate is collate_and_modify_batch else 0
    np.testing.assert_array_equal(batches[0]["gt"][first_pair_index], small_dataset.pairs["1"][0] / np.float32(1023))


def test_batch_in_forked_child_is_not_overwritten(train_split):
    context = multiprocessing.get_context("fork")
    epoch_finished = context.Event()

    def verify_batch(batch, expected_lq):
        epoch_finished.wait(60)
        os._exit(0 if np.array_equal(batch["lq"].numpy(), expected_lq) else 1)

    children = []
    for step, batch in enumerate(patch_loader(train_split, size=32, batch_size=2, num_samples=80, num_workers=1)):
        if step % 8 == 0:
            child = context.Process(target=verify_batch, args=(batch, batch["lq"].numpy().copy()))
            child.start()
            children.append(child)
    epoch_finished.set()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 5


def test_shared_memory_is_bounded_and_released_when_workers_exit(train_split):
    def count_shared_mappings():
        return Path("/proc/self/maps").read_text().count("/dev/shm/torch_")

    gc.collect()
    initial_count = count_shared_mappings()
    loader = patch_loader(train_split, size=32, batch_size=2, num_workers=2)
    for _ in range(3):
        peak_count = max(count_shared_mappings() for _ in loader)
        assert 0 < peak_count - initial_count <= 12

    deadline = time.monotonic() + 10
    while count_shared_mappings() > initial_count and time.monotonic() < deadline:
        time.sleep(0.01)
    assert count_shared_mappings() <= initial_count


def test_open_stream_reads_original_pairs_after_rebuild(tmp_path):
    original_pairs = make_source(tmp_path / "source", [1, 2])
    directory = build(tmp_path / "source", tmp_path / "built").output
    stream = load_dataset(directory, split="train", streaming=True).shuffle(seed=0)
    make_source(tmp_path / "source", {"1": make_pair(9)})
    gc.collect()
    build(tmp_path / "source", directory, replace=True)
    for batch in patch_loader(stream, size=None, batch_size=1, raw=True):
        expected_gt, _ = original_pairs[batch["id"][0]]
        np.testing.assert_array_equal(batch["gt"][0], expected_gt)


@pytest.fixture
def basicsr_options(small_dataset):
    return {"dataroot": str(small_dataset.directory), "gt_size": 24, "where": {"streak": True}}


def test_basicsr_training_dataset_returns_random_crops_of_selected_pairs(small_dataset, basicsr_options):
    torch.manual_seed(0)
    dataset = UdcsitDataset(basicsr_options | {"phase": "train"})
    samples = [dataset[0] for _ in range(30)]
    assert len(dataset) == 10
    assert len({(int(sample["top"]), int(sample["left"])) for sample in samples}) > 25
    for sample in samples:
        assert int(sample["id"]) % 4 == 0  # These pairs have the streak label.
        gt, _ = small_dataset.pairs[sample["id"]]
        expected = gt[:, sample["top"] :, sample["left"] :][:, :24, :24] / np.float32(1023)
        assert np.array_equal(sample["gt"], expected)


def test_basicsr_validation_dataset_returns_full_frames_without_augmentation(small_dataset, basicsr_options):
    (batch,) = DataLoader(UdcsitDataset(basicsr_options | {"phase": "val", "use_rot": True}))
    assert batch["lq_path"] == ["44.npy"]
    assert np.array_equal(batch["lq"][0], small_dataset.pairs["44"][1] / np.float32(1023))
