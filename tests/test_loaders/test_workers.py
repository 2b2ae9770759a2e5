"""DataLoader workers under each start method, and resuming from Lightning checkpoints."""

import pickle
import re
import resource
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from support.pairs import make_source, run_python
from udcsit_builder import build
from udcsit_datasets import load_dataset
from udcsit_loaders import patch_loader

# It has no `if __name__ == "__main__"` guard. Arguments: the source directory and the annotation file.
UNGUARDED_SCRIPT = """
import sys

import torch
from udcsit_builder import build
from udcsit_datasets import load_dataset
from udcsit_loaders import Restorer, evaluate, patch_loader

build(sys.argv[1], "udcsit", annotations=sys.argv[2], align="none")
ds = load_dataset("udcsit", split="validation[:5]")
torch.manual_seed(0)
model = Restorer(width=8)
optimizer = torch.optim.Adam(model.parameters(), 4e-3)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6)
loader = patch_loader(ds, size=256, batch_size=1, num_samples=24, num_workers=2, transform=lambda pair: pair)
for epoch in range(6):
    for batch in loader:
        optimizer.zero_grad()
        (model(batch["lq"]) - batch["gt"]).square().mean().backward()
        optimizer.step()
    scheduler.step()
print("gain", evaluate(model, ds).psnr - evaluate(None, ds).psnr)
"""
NOTEBOOK_CELL = """
class HalveInput:
    def __call__(self, pair):
        return pair | {"lq": pair["lq"] / 2}
"""
# Argument: the file of a pickled dataset.
UNPICKLE_SCRIPT = """
import pickle
import sys

with open(sys.argv[1], "rb") as file:
    row = next(iter(pickle.load(file)))
print(row["streak"], row["lq"].dtype, row["lq"].sum())
"""


def test_script_without_main_guard_builds_and_trains_with_two_workers(samples_directory, previews, tmp_path):
    """The PSNR gain is measured on the five training pairs, since the previews are too few to generalize from."""
    make_source(tmp_path / "source", {pair_id: (gt, lq) for pair_id, gt, lq in previews})
    (tmp_path / "job.py").write_text(UNGUARDED_SCRIPT)
    stdout = run_python("job.py", "source", samples_directory / "annotation_udc_sit.csv", cwd=tmp_path)
    (psnr_gain,) = re.findall("gain (.*)", stdout)
    assert float(psnr_gain) > 1


@pytest.mark.parametrize("start_method", [None, "forkserver"])
def test_lambda_and_non_importable_class_run_in_workers(train_split, start_method):
    namespace = {"__name__": "__main__"}
    exec(NOTEBOOK_CELL, namespace)
    halve_input = namespace["HalveInput"]()
    worker_options = {"num_workers": 1, "multiprocessing_context": start_method}
    batch = next(iter(patch_loader(train_split, size=16, transform=lambda pair: halve_input(pair), **worker_options)))
    original_batch = next(iter(patch_loader(train_split, size=16)))
    assert batch["lq"].equal(original_batch["lq"] / 2)


def test_unpickled_dataset_yields_same_rows_in_new_process(tmp_path):
    """A worker that is not forked receives its dataset by unpickling it."""
    pairs = make_source(tmp_path / "source", [1, 2])
    directory = build(tmp_path / "source", tmp_path / "built", align="none").output
    memory_mapped = load_dataset(directory, split="train")
    variants = {
        "memory-mapped": memory_mapped,
        "reformatted": memory_mapped.select([0]).with_format("numpy", dtype=None),
        "stream": load_dataset(directory, split="train", streaming=True).take(1),
    }
    _, lq = pairs["1"]
    for name, dataset in variants.items():
        (tmp_path / name).write_bytes(pickle.dumps(dataset))
        assert run_python("-c", UNPICKLE_SCRIPT, tmp_path / name) == f"None uint16 {lq.sum()}\n"


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_stream_yields_rows_in_worker(small_dataset, start_method):
    stream = load_dataset(small_dataset.directory, split="test", streaming=True)
    rows = list(DataLoader(stream, batch_size=None, num_workers=1, multiprocessing_context=start_method))
    assert [row["id"] for row in rows] == ["47", "48"]
    np.testing.assert_array_equal(rows[1]["gt"], small_dataset.pairs["48"][0], strict=True)


def test_retained_batches_can_outnumber_file_descriptor_limit(train_split):
    options = {"size": 8, "num_samples": 1500}
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest_descriptor = max(int(path.name) for path in Path("/proc/self/fd").iterdir())
    resource.setrlimit(resource.RLIMIT_NOFILE, (highest_descriptor + 200, hard_limit))
    try:
        batches = list(patch_loader(train_split, batch_size=1, num_workers=2, **options))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    (expected,) = patch_loader(train_split, batch_size=1500, **options)
    assert torch.cat([batch["gt"] for batch in batches]).equal(expected["gt"])


class PatchRecorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps = []

    def training_step(self, batch):
        self.steps.append((self.current_epoch, batch["id"], batch["top"].tolist()))
        return (self.weight * batch["lq"]).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit_with_lightning(loader, checkpoint_directory, resume_from=None, **checkpoint_options):
    """Train until the end of the fourth epoch, and return (epoch, ids, tops) for each step."""
    checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
        checkpoint_directory, "{step}", save_top_k=-1, **checkpoint_options
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=4,
        callbacks=checkpoint_callback,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = PatchRecorder()
    trainer.fit(module, loader, ckpt_path=resume_from)
    return module.steps


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "loader_class": DataLoader},
        {"loader_class": StatefulDataLoader},
        {"num_workers": 2, "loader_class": StatefulDataLoader},
    ],
    ids=str,
)
def test_lightning_resumes_exactly_from_end_of_epoch_checkpoint(train_split, tmp_path, options):
    def create_loader():
        return patch_loader(train_split, size=16, batch_size=4, num_samples=24, **options)

    all_steps = fit_with_lightning(create_loader(), tmp_path / "original")
    assert len({(tuple(pair_ids), tuple(tops)) for _, pair_ids, tops in all_steps}) == 24
    resumed_steps = fit_with_lightning(create_loader(), tmp_path / "resumed", tmp_path / "original/step=12.ckpt")
    assert resumed_steps == all_steps[12:]


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("step", [8, 12])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"loader_class": StatefulDataLoader}], ids=str)
def test_lightning_resumes_exactly_from_checkpoint_within_epoch(train_split, tmp_path, options, step):
    def create_loader():
        return patch_loader(train_split, size=16, batch_size=4, num_samples=24, **options)

    all_steps = fit_with_lightning(create_loader(), tmp_path / "original", every_n_train_steps=4)
    resumed_steps = fit_with_lightning(create_loader(), tmp_path / "resumed", tmp_path / f"original/step={step}.ckpt")
    assert resumed_steps == all_steps[step:]


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning_resumes_stream_of_unknown_length(small_dataset, tmp_path):
    def create_loader():
        return patch_loader(load_dataset(small_dataset.directory, split="test", streaming=True), size=16, batch_size=8)

    all_steps = fit_with_lightning(create_loader(), tmp_path / "original")
    resumed_steps = fit_with_lightning(create_loader(), tmp_path / "resumed", tmp_path / "original/step=4.ckpt")
    assert resumed_steps == all_steps[4:]
