"""`set_epoch(batch_size=)`. The expected batches come from a new loader that is created with that batch size."""

import lightning
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from udcsit_datasets import UdcsitError
from udcsit_loaders import PatchDataset, RandomPatchSampler, patch_loader


def summarize_batches(batches):
    """Return the ids, the shape and a checksum of the pixels of each batch."""
    return [(batch["id"], batch["lq"].shape, batch["lq"].sum().item()) for batch in batches]


def load_expected_epoch(ds, epoch, start=0, **options):
    loader = patch_loader(ds, **options)
    loader.sampler.set_epoch(epoch, start)
    return summarize_batches(loader)


@pytest.mark.parametrize(
    "options", [{}, {"loader_class": DataLoader}, {"num_workers": 1, "persistent_workers": True}], ids=str
)
def test_batch_size_applies_to_this_and_later_epochs(train_split, options):
    loader = patch_loader(train_split, size=16, batch_size=16, **options)
    list(loader)
    loader.sampler.set_epoch(1, size=32, batch_size=6)
    for epoch in (1, 2):
        assert summarize_batches(loader) == load_expected_epoch(train_split, epoch, size=32, batch_size=6)


@given(batch_size=st.integers(1, 12), start=st.integers(0, 21), rank=st.integers(0, 2), drop_last=st.booleans())
def test_length_and_batches_are_correct_for_any_rank_and_start(train_split, batch_size, start, rank, drop_last):
    options = {"size": 8, "num_samples": 20, "rank": rank, "num_replicas": 3}
    loader = patch_loader(train_split, drop_last=drop_last, **options)
    loader.sampler.set_epoch(2, start, batch_size=batch_size)
    sampler = RandomPatchSampler(train_split, **options)
    sampler.set_epoch(2, start)
    expected_loader = DataLoader(PatchDataset(train_split), batch_size, sampler=sampler, drop_last=drop_last)
    assert (len(loader), loader.batch_size) == (len(expected_loader), batch_size)
    assert summarize_batches(loader) == summarize_batches(expected_loader)


def test_batch_size_does_not_affect_iteration_that_is_reading_ahead(train_split, monkeypatch):
    monkeypatch.setattr("udcsit_loaders.batching.read_ahead.MIN_PATCH_VALUES_FOR_THREADS", 0)
    loader = patch_loader(train_split, size=16, batch_size=8)
    batches = iter(loader)
    next(batches)
    loader.sampler.set_epoch(1, batch_size=3)
    assert summarize_batches(batches) == load_expected_epoch(train_split, 0, 8, size=16, batch_size=8)
    assert summarize_batches(loader) == load_expected_epoch(train_split, 1, size=16, batch_size=3)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_torchdata_state_restores_batch_size(train_split, num_workers):
    options = {"size": 16, "loader_class": StatefulDataLoader, "num_workers": num_workers}
    original = patch_loader(train_split, **options)
    original.sampler.set_epoch(3, batch_size=6)
    next(iter(original))
    resumed = patch_loader(train_split, **options)
    resumed.load_state_dict(original.state_dict())
    assert summarize_batches(resumed) == load_expected_epoch(train_split, 3, 6, size=16, batch_size=6)
    assert summarize_batches(resumed) == load_expected_epoch(train_split, 4, size=16, batch_size=6)


def test_torchdata_state_without_schedule_resumes_with_another_batch_size(train_split):
    original = patch_loader(train_split, size=16, loader_class=StatefulDataLoader)
    next(iter(original))
    resumed = patch_loader(train_split, size=16, batch_size=5, loader_class=StatefulDataLoader)
    resumed.load_state_dict(original.state_dict())
    assert summarize_batches(resumed) == load_expected_epoch(train_split, 0, 16, size=16, batch_size=5)


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_lightning_follows_schedule_when_it_reloads_loader(train_split):
    loader = patch_loader(train_split, size=16)
    batch_sizes = []

    class RecordingModule(lightning.LightningModule):
        def train_dataloader(self):
            loader.sampler.set_epoch(self.current_epoch, batch_size=[20, 8][self.current_epoch])
            return loader

        def training_step(self, batch):
            batch_sizes.append(len(batch["id"]))

        def predict_step(self, batch):
            return len(batch["id"])

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    quiet_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, reload_dataloaders_every_n_epochs=1, **quiet_options)
    trainer.fit(RecordingModule())
    assert batch_sizes == [20] * 2 + [8] * 5
    assert trainer.predict(RecordingModule(), loader) == [8] * 5


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
@pytest.mark.parametrize("batch_size", [8, 40])
def test_batch_size_change_is_rejected_when_lightning_keeps_epoch_length(train_split, batch_size):
    loader = patch_loader(train_split, size=16, batch_size=20)

    class SchedulingModule(lightning.LightningModule):
        def on_train_epoch_end(self):
            loader.sampler.set_epoch(self.current_epoch + 1, batch_size=batch_size)

        def training_step(self, batch):
            return None

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, barebones=True)
    with pytest.raises(UdcsitError, match="reload_dataloaders_every_n_epochs=1"):
        trainer.fit(SchedulingModule(), loader)
    assert len(list(loader)) == 40 // batch_size


@pytest.mark.parametrize("batch_size", [0, 2.5, True])
def test_invalid_batch_size_is_rejected(train_split, batch_size):
    with pytest.raises(UdcsitError, match=f"batch_size={batch_size}"):
        patch_loader(train_split, size=16).sampler.set_epoch(0, batch_size=batch_size)


def test_batch_size_is_rejected_by_sampler_of_custom_loader(train_split):
    with pytest.raises(UdcsitError, match="create another DataLoader"):
        RandomPatchSampler(train_split, 16).set_epoch(0, batch_size=4)
