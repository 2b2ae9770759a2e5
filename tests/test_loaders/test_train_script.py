"""train.py: training, option validation, and checkpoints, including their use by restore.py."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.modules.module import register_module_forward_hook

from support import networks
from support.pairs import make_source, run_python
from udcsit_builder import build
from udcsit_loaders import Restorer, evaluate, patch_loader
from udcsit_loaders.checkpoints import get_dataset_name

SCRIPTS_DIRECTORY = Path(__file__).parents[2] / "scripts"
TRAIN_SCRIPT = SCRIPTS_DIRECTORY / "train.py"
TORCHRUN_ARGUMENTS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
# A file for --model. It creates the file "executed" when it runs.
FACTORY_MODULE = """
import pathlib

import torch

pathlib.Path("executed").touch()

def create_plain():
    return torch.nn.Conv2d(4, 4, 1)

def create_compiled():
    return torch.compile(create_plain(), backend="eager")
"""
# Runs train.py until its first progress line of epoch 1, which it prints after saving a checkpoint.
INTERRUPTED_TRAINING = f"""
import builtins
import runpy
import sys

def exit_in_second_epoch(line, **_):
    if line.startswith("epoch 1"):
        sys.exit()

builtins.print = exit_in_second_epoch
runpy.run_path({str(TRAIN_SCRIPT)!r}, run_name="__main__")
"""
TWO_EPOCH_OPTIONS = [
    *("--sizes", "16/12", 32),
    *("--epochs", 2),
    *("--samples", 240),
    *("--save-every", 7),
    *("--focus", "glare=1", "uniform=2"),
    *("--loss", "charbonnier", "ssim=0.1"),
    *("--ema", 0.9),
    *("--flare-weight", 1),
    "--flips",
    "--conditioned",
    "--tensorboard",
]


@pytest.fixture
def run_script(tmp_path, monkeypatch):
    """A function that runs a script in this process, with `tmp_path` as the working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY)

    def run_as_main(script_name, *arguments):
        monkeypatch.setattr(sys, "argv", [script_name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS_DIRECTORY / script_name), run_name="__main__")

    return run_as_main


@pytest.fixture
def run_training(run_script):
    """A function that runs train.py for one step."""
    return lambda *arguments: run_script("train.py", "--sizes", 16, "--epochs", 1, "--samples", 8, *arguments)


def build_dataset(directory, **seeds_by_split):
    for split, seeds in seeds_by_split.items():
        make_source(directory.parent / "source" / split, seeds)
    return build(directory.parent / "source", directory, align="none").output


def parse_psnr(stdout):
    """Return (input PSNR, restored PSNR) from the last line that train.py printed."""
    match = re.fullmatch(r"PSNR: (\S+) dB for the input, (\S+) dB restored", stdout.splitlines()[-1])
    return float(match[1]), float(match[2])


@pytest.mark.parametrize("launcher", [[], TORCHRUN_ARGUMENTS], ids=["one process", "torchrun"])
def test_custom_network_is_trained_and_its_predictions_are_saved(small_dataset, tmp_path, launcher):
    options = [
        *("--model", f"{networks.__file__}:MultiScaleNetwork"),
        *("--sizes", 32),
        *("--epochs", 1),
        *("--samples", 400),
        *("--lr", 0.02),
        *("--save-to", "results"),
    ]
    stdout = run_python(*launcher, TRAIN_SCRIPT, small_dataset.directory, *options, cwd=tmp_path)
    input_psnr, restored_psnr = parse_psnr(stdout)
    assert restored_psnr > input_psnr
    assert len(list(tmp_path.glob("results/*.npy"))) == 6

    weights = torch.load(tmp_path / "runs/udcsit-MultiScaleNetwork.pt")["model"]
    _, lq = small_dataset.pairs["42"]
    expected = weights["gain"].item() * lq / 1023 + weights["offset"].item()
    np.testing.assert_allclose(np.load(tmp_path / "results/42.npy"), expected, atol=1e-6)


@pytest.fixture(scope="module")
def uninterrupted_run(small_dataset, tmp_path_factory):
    """(stdout, checkpoint path) of a training run of the baseline with `TWO_EPOCH_OPTIONS`."""
    checkpoint_path = tmp_path_factory.mktemp("training") / "uninterrupted.pt"
    stdout = run_python(TRAIN_SCRIPT, small_dataset.directory, *TWO_EPOCH_OPTIONS, "--checkpoint", checkpoint_path)
    return stdout, checkpoint_path


def test_training_baseline_improves_psnr(uninterrupted_run):
    stdout, _ = uninterrupted_run
    input_psnr, restored_psnr = parse_psnr(stdout)
    assert restored_psnr > input_psnr + 3


def test_interrupted_training_resumes_to_same_weights(small_dataset, uninterrupted_run, tmp_path):
    arguments = [small_dataset.directory, *TWO_EPOCH_OPTIONS]
    run_python("-c", INTERRUPTED_TRAINING, *arguments, "--checkpoint", tmp_path / "resumed.pt")
    assert torch.load(tmp_path / "resumed.pt")["seen"] == 240 + 7 * 8
    run_python(TRAIN_SCRIPT, *arguments, "--checkpoint", tmp_path / "resumed.pt")

    _, uninterrupted_checkpoint = uninterrupted_run
    expected_state = torch.load(uninterrupted_checkpoint)
    resumed_state = torch.load(tmp_path / "resumed.pt")
    for name in ("model", "training_model"):
        torch.testing.assert_close(resumed_state[name], expected_state[name], rtol=0, atol=0)


def test_each_phase_uses_its_batch_size(uninterrupted_run):
    _, checkpoint_path = uninterrupted_run
    assert torch.load(checkpoint_path)["optimizer"]["state"][0]["step"] == 240 // 12 + 240 // 8


def test_scores_of_each_epoch_are_logged_and_final_scores_are_those_of_saved_model(small_dataset, uninterrupted_run):
    _, checkpoint_path = uninterrupted_run
    model = Restorer(conditioned=True)
    model.load_state_dict(torch.load(checkpoint_path)["model"])
    expected = evaluate(model, small_dataset.directory, progress=False)
    assert checkpoint_path.with_suffix(".json").read_text() == expected.to_json()

    events = EventAccumulator(str(checkpoint_path.with_suffix(".tensorboard"))).Reload()
    validations = events.Scalars("validation/psnr")
    assert [event.step for event in validations] == [240, 480]
    assert validations[-1].value == pytest.approx(expected.psnr)
    assert events.Scalars("train/loss")


def test_saved_model_is_moving_average_of_trained_weights(run_training, small_dataset):
    Path("factories.py").write_text(FACTORY_MODULE)
    options = [small_dataset.directory, "--model", "factories.py:create_compiled", "--lr", 0.1, "--ema", 0.2]
    weights = []
    for epoch_count in (1, 2, 3):
        run_training(*options, "--epochs", epoch_count, "--checkpoint", "run.pt")
        weights.append(torch.load("run.pt")["training_model"]["weight"])
    average = 2 / 11 * weights[0] + 9 / 11 * weights[1]  # The first decay is limited by the warm-up.
    torch.testing.assert_close(torch.load("run.pt")["model"]["weight"], 0.2 * average + 0.8 * weights[2])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_applies_to_training_and_not_to_validation(run_training, small_dataset, dtype):
    Path("factories.py").write_text(FACTORY_MODULE)
    dtypes_by_training_mode = {}

    def record_dtype(module, _, output):
        if isinstance(module, torch.nn.Conv2d):
            dtypes_by_training_mode[module.training] = output.dtype

    with register_module_forward_hook(record_dtype):
        run_training(small_dataset.directory, "--model", "factories.py:create_plain", "--amp", dtype)
    assert dtypes_by_training_mode == {True: getattr(torch, dtype), False: torch.float32}


def test_printed_loss_is_weighted_sum_for_unflipped_patches(run_training, small_dataset, capsys):
    options = ["--loss", "l2=100", "amplitude=0.5", "--flare-weight", 0, "--focus", "uniform", "--no-flips"]
    run_training(small_dataset.directory, *options)
    batch = next(iter(patch_loader(small_dataset.directory, size=16, batch_size=8)))
    lq, gt = batch["lq"].numpy(), batch["gt"].numpy()  # The baseline starts as the identity.
    expected = 100 * np.square(lq - gt).mean() + 0.5 * np.abs(np.abs(np.fft.fft2(lq)) - np.abs(np.fft.fft2(gt))).mean()
    assert float(re.search(r"loss (\S+)", capsys.readouterr().out)[1]) == pytest.approx(expected, abs=2e-4)


def test_resume_rejects_checkpoint_of_another_revision(run_training, tmp_path):
    run_training(build_dataset(tmp_path / "original/data", train=[1], validation=[2]))
    checkpoint_bytes = Path("runs/data.pt").read_bytes()
    with pytest.raises(SystemExit, match="it had another dataset revision"):
        run_training(build_dataset(tmp_path / "swapped/data", train=[2], validation=[1]))
    assert Path("runs/data.pt").read_bytes() == checkpoint_bytes


@pytest.mark.parametrize("options", [["--loss", "l1"], ["--ema"], ["--seed", 1, "--checkpoint", "runs/udcsit.pt"]])
def test_resume_rejects_checkpoint_with_different_options(run_training, small_dataset, options):
    run_training(small_dataset.directory)
    with pytest.raises(SystemExit, match=f"it had another {options[0]}"):
        run_training(small_dataset.directory, *options)


def test_each_seed_has_separate_reproducible_checkpoint(run_training, small_dataset):
    def load_head_weight(checkpoint_name):
        return torch.load(f"runs/{checkpoint_name}.pt")["model"]["head.weight"]

    run_training(small_dataset.directory, "--seed", 0)
    run_training(small_dataset.directory, "--seed", 1)
    run_training(small_dataset.directory, "--seed", 1, "--checkpoint", "runs/repeated.pt")
    assert load_head_weight("udcsit-seed1").equal(load_head_weight("repeated"))
    assert not load_head_weight("udcsit").equal(load_head_weight("udcsit-seed1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--epochs", 0], "--epochs 0"),
        (["--save-every", 0], "--save-every 0"),
        (["--lr", "nan"], "--lr nan"),
        (["--sizes", 16, 0], "size=0"),
        (["--sizes", "16/0"], "batch_size=0"),
        (["--loss", "l3"], "--loss l3"),
        (["--loss", "l1=-1"], "coefficients of the losses"),
        (["--ema", 1], "--ema 1"),
        (["--tile", 0], "tile=0"),
        (["--model", f"{networks.__file__}:MultipleOfEightNetwork", "--multiple", 7], "fails on a validation frame"),
        (["--save-to", "results"], "did not write"),
    ],
)
def test_invalid_options_are_rejected_before_training(run_training, small_dataset, options, message):
    Path("results").mkdir()
    Path("results/46.npy").write_text("an unrelated file")
    with pytest.raises(SystemExit, match=message):
        run_training(small_dataset.directory, *options)
    assert not Path("runs").exists()


def test_missing_validation_split_is_rejected_before_training(run_training, tmp_path):
    with pytest.raises(SystemExit, match="validation"):
        run_training(build_dataset(tmp_path / "data", train=[1]))
    assert not Path("runs").exists()


@pytest.fixture
def dataset_address(small_dataset):
    """The "host:port/path" of `small_dataset` on an HTTP server on loopback."""
    server_script = SCRIPTS_DIRECTORY / "benchmarks/delayed_server.py"
    command = [sys.executable, server_script, small_dataset.directory.parent, "0", "1e10"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        yield f"127.0.0.1:{int(server.stdout.readline())}/udcsit"
        server.terminate()


def test_training_from_url_matches_directory_and_omits_credentials(run_training, small_dataset, dataset_address, capfd):
    run_training(small_dataset.directory, "--checkpoint", "local.pt")
    run_training(f"http://user:secret@{dataset_address}", "--save-to", "results")
    assert "secret" not in "".join(capfd.readouterr())
    assert b"secret" not in Path("runs/udcsit.pt").read_bytes()
    torch.testing.assert_close(torch.load("runs/udcsit.pt")["model"], torch.load("local.pt")["model"], rtol=0, atol=0)


@pytest.mark.parametrize("url", ["https://example.invalid/udcsit?token=a/secret", "https://user:secret@udcsit"])
def test_checkpoint_name_omits_credentials_of_url(url):
    assert get_dataset_name(url) == "udcsit"


@pytest.mark.parametrize("content", [b"", b"not a checkpoint"])
def test_file_that_is_not_checkpoint_is_rejected_and_kept(run_training, small_dataset, content):
    Path("run.pt").write_bytes(content)
    with pytest.raises(SystemExit, match=r"run\.pt: it is corrupt, or is not a training checkpoint"):
        run_training(small_dataset.directory, "--checkpoint", "run.pt")
    assert Path("run.pt").read_bytes() == content


def test_tensorboard_is_required_only_by_its_option(run_training, small_dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    run_training(small_dataset.directory)
    with pytest.raises(SystemExit, match="requires the package tensorboard"):
        run_training(small_dataset.directory, "--tensorboard")


def test_compiled_network_resumes_from_checkpoint_with_uncompiled_keys(run_training, small_dataset):
    Path("factories.py").write_text(FACTORY_MODULE)
    run_training(small_dataset.directory, "--model", "factories.py:create_compiled")
    run_training(small_dataset.directory, "--model", "factories.py:create_compiled", "--epochs", 2)
    checkpoint = torch.load("runs/udcsit-create_compiled.pt")
    assert list(checkpoint["model"]) == ["weight", "bias"]
    assert checkpoint["seen"] == 16


def test_restore_executes_model_file_only_when_passed_explicitly(run_training, run_script, small_dataset):
    Path("factories.py").write_text(FACTORY_MODULE)
    run_training(small_dataset.directory, "--model", "factories.py:create_plain")
    Path("executed").unlink()
    Image.fromarray(np.zeros((20, 30, 3), np.uint8)).save("photo.png")

    with pytest.raises(SystemExit, match="pass --model FILE:FACTORY"):
        run_script("restore.py", "runs/udcsit-create_plain.pt", "photo.png")
    assert not Path("executed").exists()

    run_script("restore.py", "runs/udcsit-create_plain.pt", "photo.png", "--model", "factories.py:create_plain")
    assert Image.open("photo-restored.png").width > 0
