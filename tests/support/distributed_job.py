"""A two-process training job. Usage: `distributed_job.py FRAMEWORK DATASET OUTPUT_DIRECTORY`.

For each scenario, each rank writes `<scenario>-<rank>.json`, which lists the patches of two training epochs and the
ids of the validation frames that the rank received.
"""

import json
import os
import sys
from pathlib import Path

import torch

from udcsit_loaders import patch_loader

FRAMEWORK, DATASET, OUTPUT_DIRECTORY = sys.argv[1:]


def create_loaders(frame_count=12, **options):
    """Return a training loader of patches and a validation loader of `frame_count` full frames."""
    return (
        patch_loader(DATASET, size=16, batch_size=6, num_samples=64, **options),
        patch_loader(DATASET, split=f"train[:{frame_count}]", size=None, batch_size=4, **options),
    )


def get_locations(batch):
    """Return (id, top, left) for each patch of `batch`."""
    return list(zip(batch["id"], batch["top"].tolist(), batch["left"].tolist(), strict=True))


def write_result(scenario, epoch_locations, frame_ids):
    path = Path(OUTPUT_DIRECTORY, f"{scenario}-{torch.distributed.get_rank()}.json")
    path.write_text(json.dumps([epoch_locations, frame_ids]))


def record_scenario(scenario, train_loader, validation_loader):
    """Iterate over two training epochs and one validation pass, and write the result."""
    expected_batch_count = len(train_loader)
    epochs = [[get_locations(batch) for batch in train_loader] for _ in range(2)]
    assert len(epochs[0]) == expected_batch_count
    epoch_locations = [[location for batch in epoch for location in batch] for epoch in epochs]
    frame_ids = [pair_id for batch in validation_loader for pair_id in batch["id"]]
    write_result(scenario, epoch_locations, frame_ids)


def run_accelerate_scenarios():
    from accelerate import Accelerator

    # These loaders are created before `Accelerator` initializes the process group.
    early_loaders = create_loaders()
    early_loaders_to_prepare = create_loaders()
    assert len(early_loaders[0]) == 6

    accelerator = Accelerator(cpu=True)
    record_scenario("created before the process group", *early_loaders)
    record_scenario("created after the process group", *create_loaders())
    record_scenario("prepared, created before the process group", *accelerator.prepare(*early_loaders_to_prepare))
    record_scenario("prepared, with workers", *accelerator.prepare(*create_loaders(num_workers=1)))
    record_scenario("prepared, 9 frames", *accelerator.prepare(*create_loaders(frame_count=9)))

    # `set_epoch` on the original sampler controls the prepared loader: start=12 skips one batch on each rank.
    train_loader, _ = create_loaders()
    prepared_loader = accelerator.prepare(train_loader)
    first_epoch = list(create_loaders()[0])
    train_loader.sampler.set_epoch(0, start=12)
    assert list(map(get_locations, prepared_loader)) == list(map(get_locations, first_epoch[1:]))

    for batch_size in (4, 10):
        train_loader.sampler.set_epoch(0, batch_size=batch_size)
        expected_loader = patch_loader(DATASET, size=16, batch_size=batch_size, num_samples=64)
        assert len(prepared_loader) == len(expected_loader)
        assert list(map(get_locations, prepared_loader)) == list(map(get_locations, expected_loader))

    accelerator.dataloader_config.split_batches = True
    record_scenario("prepared, split batches", *accelerator.prepare(*create_loaders()))


def run_lightning_scenarios():
    import lightning

    class RecordingModule(lightning.LightningModule):
        def __init__(self, scenario):
            super().__init__()
            self.scenario = scenario
            self.layer = torch.nn.Conv2d(4, 4, 1)
            self.epoch_locations = [[], []]
            self.frame_ids = []

        def training_step(self, batch):
            self.epoch_locations[self.current_epoch] += get_locations(batch)
            return self.layer(batch["lq"]).mean()

        def validation_step(self, batch):
            self.frame_ids += batch["id"]

        def on_fit_end(self):
            write_result(self.scenario, self.epoch_locations, self.frame_ids)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    class RecordingModuleWithLoaders(RecordingModule):
        def train_dataloader(self):
            return create_loaders()[0]

        def val_dataloader(self):
            return create_loaders()[1]

    def create_trainer(use_distributed_sampler):
        return lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=2,
            check_val_every_n_epoch=2,
            use_distributed_sampler=use_distributed_sampler,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            num_sanity_val_steps=0,
        )

    # These loaders are created before the first `fit` initializes the process group.
    early_loaders = {True: create_loaders(), False: create_loaders()}
    for use_distributed_sampler, loaders in early_loaders.items():
        module = RecordingModule(f"loaders passed to fit, {use_distributed_sampler=}")
        create_trainer(use_distributed_sampler).fit(module, *loaders)
        module = RecordingModuleWithLoaders(f"loaders from hooks, {use_distributed_sampler=}")
        create_trainer(use_distributed_sampler).fit(module)


if __name__ == "__main__":
    run_scenarios = {"accelerate": run_accelerate_scenarios, "lightning": run_lightning_scenarios}[FRAMEWORK]
    run_scenarios()
    torch.distributed.barrier()
    os._exit(0)
