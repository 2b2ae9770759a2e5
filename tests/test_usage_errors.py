"""A common mistake in using the API or the command line raises an error that names the correct usage."""

import pytest
import torch
from torchvision import transforms as transforms_v1

from udcsit_builder import align, build, export, read_frame, simulate, table
from udcsit_builder.cli import app
from udcsit_datasets import UdcsitError, filter_pairs, load_dataset, metrics, preview, render
from udcsit_loaders import Restorer, evaluate, losses, patch_loader, transforms
from udcsit_loaders.basicsr import UdcsitDataset

# Each key is a regular expression for the error message. Each call takes the `small_dataset` fixture.
INVALID_CALLS = {
    r"crop=128 .*\(height, width\)": lambda dataset: build(dataset.source, crop=128),
    r"crop='64x64'": lambda dataset: build(dataset.source, crop="64x64"),
    "`where` must be a dict": lambda dataset: build(dataset.source, where="streak=true"),
    "True, without quotes": lambda dataset: build(dataset.source, where={"streak": "true"}),
    "`credit` must be a `Credit`": lambda dataset: build(dataset.source, credit="Me"),
    "the `pixels`": lambda dataset: align(*[read_frame(dataset.source / "GT/1.npy")] * 2),
    "a directory, a URL or a repo": lambda dataset: export(load_dataset(dataset.directory), "out"),
    "`psf` must be a file's path": lambda dataset: simulate(dataset.directory, psf=torch.ones(3, 3).numpy()),
    "takes no clarity": lambda dataset: simulate(dataset.directory, model="feng", clarity=0.5),
    "write split='train'": lambda dataset: load_dataset(dataset.directory, "train"),
    "one split's directory": lambda dataset: load_dataset(dataset.directory / "train"),
    r"filter_pairs\(load_dataset": lambda dataset: filter_pairs(dataset.directory, streak=True),
    "has no frames": lambda dataset: preview(load_dataset(dataset.directory, "annotations", split="test")[0]),
    "images already": lambda dataset: preview(load_dataset(dataset.directory, "preview", split="test")[0]),
    "loader.dataset.encoding": lambda dataset: render(
        torch.rand(4, 8, 8), next(iter(patch_loader(dataset.directory, size=8)))
    ),
    "use `render`": lambda dataset: transforms.to_rgb(dataset.pairs["1"][0]),
    "seed=None": lambda dataset: patch_loader(dataset.directory, size=8, seed=None),
    "size=8.0": lambda dataset: patch_loader(dataset.directory, size=8.0),
    "batch_size=None": lambda dataset: patch_loader(dataset.directory, size=8, batch_size=None),
    "num_samples=1000.0": lambda dataset: patch_loader(dataset.directory, size=8, num_samples=1e3),
    r"stride=\(8, 8\)": lambda dataset: patch_loader(dataset.directory, size=8, stride=(8, 8)),
    "tile=True": lambda dataset: evaluate(Restorer(), dataset.directory, tile=True),
    "not its class": lambda dataset: evaluate(Restorer, dataset.directory),
    "`metrics` must be a dict": lambda dataset: evaluate(None, dataset.directory, metrics=[torch.dist]),
    "such as L1Loss": lambda dataset: evaluate(None, dataset.directory, metrics={"l1": torch.nn.L1Loss}),
    "model and then the dataset": lambda dataset: evaluate(dataset.directory, Restorer()),
    r"ds\['validation'\]": lambda dataset: evaluate(None, load_dataset(dataset.directory)),
    "`autocast` must be": lambda dataset: evaluate(Restorer(), dataset.directory, autocast="bfloat16"),
    "a region has only psnr": lambda dataset: evaluate(None, dataset.directory).mean("ssim", "Inside flare"),
    "the text of a JSON file": lambda dataset: table(evaluate(None, dataset.directory).to_json()),
    "with v2.Compose": lambda dataset: patch_loader(dataset.directory, size=8, transform=[transforms.RandomDihedral()]),
    "such as RandomDihedral": lambda dataset: patch_loader(dataset.directory, transform=transforms.RandomDihedral),
    "takes no sampler": lambda dataset: patch_loader(dataset.directory, size=8, sampler=[0]),
    "did you mean 'transform'": lambda dataset: patch_loader(dataset.directory, size=8, use_hflip=True),
    "set dataroot": lambda dataset: UdcsitDataset({"phase": "val", "dataroot_gt": dataset.directory}),
    "does not apply mean": lambda dataset: UdcsitDataset({"phase": "val", "dataroot": dataset.directory, "mean": [1]}),
    "a row or a batch": lambda _: preview(torch.rand(4, 8, 8)),
    "For another range": lambda dataset: metrics.ssim(*(frame.astype(float) for frame in dataset.pairs["1"])),
    r"data_range=\(0, 1\)": lambda _: metrics.psnr(torch.rand(4, 8, 8), torch.rand(4, 8, 8), data_range=(0, 1)),
    "must be an `Encoding`": lambda _: losses.PerceptualLoss("cuda"),
    "layer_weights must be": lambda _: losses.PerceptualLoss(layer_weights={"conv5_4": 1}),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_names_the_fix_and_writes_no_files(small_dataset, tmp_path, monkeypatch, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UdcsitError, match=message):
        INVALID_CALLS[message](small_dataset)
    assert not any(tmp_path.iterdir())


def test_single_image_transform_error_suggests_transforms_v2(train_split):
    with pytest.raises(TypeError) as error:
        next(iter(patch_loader(train_split, size=8, transform=transforms_v1.RandomHorizontalFlip(1))))
    assert "transforms.v2" in error.value.__notes__[0]


def test_v1_compose_of_pair_transforms_is_accepted(train_split):
    transform = transforms_v1.Compose([transforms.RandomDihedral()])
    assert next(iter(patch_loader(train_split, size=8, transform=transform)))


@pytest.fixture
def build_arguments(small_dataset, tmp_path):
    """Valid arguments of a dry run, in which a flag is repeated."""
    output_directory = str(tmp_path / "out")
    return [
        "build",
        str(small_dataset.source),
        "-o",
        output_directory,
        "--dry-run",
        "--dry-run",
        "--where",
        "glare=true",
    ]


def test_repeated_flag_and_list_option_are_accepted(build_arguments, run_udcsit):
    status, _ = run_udcsit(*build_arguments, "--where", "shimmer=true")
    assert status == 0


def test_repeated_single_value_option_is_rejected(build_arguments, capsys):
    with pytest.raises(SystemExit):
        app([*build_arguments, "--split", "train", "--split=test"])
    assert "--split is given 2 times" in capsys.readouterr().err
