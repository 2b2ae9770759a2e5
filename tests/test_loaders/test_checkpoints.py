"""`Checkpoint` in a user's own training loop."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

from udcsit_datasets import UdcsitError
from udcsit_loaders.checkpoints import Checkpoint


def create_components():
    """Return an optimizer and its scheduler, whose learning rates are NumPy scalars."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    return {
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step)),
    }


def test_run_with_numpy_scalars_and_paths_resumes(tmp_path):
    config = {"dataset": Path("udcsit"), "weights": [np.float32(0.5)]}
    components = create_components()
    components["optimizer"].step()
    components["scheduler"].step()
    Checkpoint(tmp_path / "run.pt", components, config).save(np.int64(64))
    resumed_components = create_components()
    assert Checkpoint(tmp_path / "run.pt", resumed_components, config).load() == 64
    assert resumed_components["optimizer"].param_groups[0]["lr"] == np.cos(1)


def test_home_directory_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Checkpoint("~/runs/run.pt", {}).save(0)
    assert (tmp_path / "runs/run.pt").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "."}, "is a directory"),
        ({"components": torch.nn.Identity()}, "`components` must be a dict"),
        ({"components": {"step": 3}}, r"components\['step'\]"),
        ({"config": {"args": Namespace()}}, r"config\['args'\] .* Namespace"),
        ({"metadata": {"schedule": lambda step: step}}, r"metadata\['schedule'\]"),
    ],
)
def test_checkpoint_that_could_not_be_restored_is_rejected_before_training(tmp_path, arguments, message):
    with pytest.raises(UdcsitError, match=message):
        Checkpoint(**{"path": tmp_path / "run.pt", "components": {}} | arguments)
