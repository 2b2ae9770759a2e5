"""The rows of `bench_real_size.py`, in the order in which they run.

Each form has its own working directory. A step's variables are `base`, the directory or URL that has the form's
datasets; `form` and `other_form`, the build options; and `pair_id`, the id of a validation pair. The directory
`scratch` is deleted after each step.
"""

from dataclasses import KW_ONLY, dataclass

FORMS = ("plain", "compact", "remote")
LOCAL_FORMS = FORMS[:2]
ONE_FORM = FORMS[:1]
"""For a step that takes no dataset."""
ARCHIVE_NAME = "UDC-SIT.tar.gz"
SMALL_ARCHIVE_NAME = "small.tar.gz"
SMALL_PAIR_COUNT = 12
SMALL_FRAME_SIZE = (448, 320)
PRELOADED_MODULES = [
    *("__main__", "blosc2", "cv2", "datasets", "matplotlib.figure", "scipy.fft", "torch._dynamo"),
    *("udcsit_datasets.huggingface.streams", "udcsit_datasets.huggingface.tables", "udcsit_datasets.io.stores"),
    *("udcsit_builder.alignment.dft", "udcsit_builder.commands.simulate"),
    *("udcsit_loaders.losses", "udcsit_loaders.transforms"),
]
"""The slow imports, which no function's time includes."""
IMPORTS = """
import pathlib, datasets, numpy as np, torch
from udcsit_builder import *
from udcsit_datasets import *
from udcsit_loaders import *
from udcsit_loaders import checkpoints, losses, transforms
dataset, sample, single, small = (f"{base}/{name}" for name in ("udcsit", "sample", "single", "small"))
"""


@dataclass(frozen=True)
class Step:
    name: str
    _: KW_ONLY
    forms: tuple[str, ...] = FORMS
    requires: str = "."
    """A file that an earlier step writes. The step is skipped without it."""
    builds_dataset: bool = False
    """Whether most later steps read its result, so that it runs even if its row is skipped."""


@dataclass(frozen=True)
class Command(Step):
    arguments: str
    stdout_filename: str = "stdout.log"


@dataclass(frozen=True)
class Function(Step):
    """Only `statement` is timed. With `warms_up`, its second execution is."""

    statement: str
    setup: str = ""
    warms_up: bool = False


PAIR_SETUP = """
row = load_dataset(dataset, split="validation")[0]
encoding, cell = Encoding.from_row(row), tuple(row["bayer_cell"])
gt, lq = encoding.normalize(row["gt"]), encoding.normalize(row["lq"])
frame = torch.from_numpy(lq)
"""
BATCH_SETUP = """
raw_batch = next(iter(patch_loader(dataset, size=128, raw=True)))
batch = next(iter(patch_loader(dataset, size=128)))
cell = PatchDataset(dataset).encoding.bayer_cell
prediction, gt = batch["lq"].as_subclass(torch.Tensor).requires_grad_(), batch["gt"].as_subclass(torch.Tensor)
"""
DISPLAY_SETUP = f"{PAIR_SETUP}display = DisplayModel.from_file('display.npz')"
CHECKPOINT_SETUP = "model = Restorer(); checkpoint = checkpoints.Checkpoint('scratch/model.pt', {'model': model})"
BUILD_ARGUMENTS = f"build ../{ARCHIVE_NAME} --align none {{form}}"


def create_array_step(name, statement, setup=PAIR_SETUP, **options):
    """Return the step of a function that takes no dataset."""
    return Function(name, statement, setup, warms_up=True, forms=ONE_FORM, **options)


def create_batch_step(name, statement, **options):
    return create_array_step(f"{name}, 16 patches of 128 px", statement, BATCH_SETUP, **options)


def create_loss_step(class_name, arguments="", patch_count=16):
    name = f"`{class_name}` and its gradient, {patch_count} patches of 128 px"
    statement = f"loss(prediction[:{patch_count}], gt[:{patch_count}]).backward()"
    return create_array_step(name, statement, f"{BATCH_SETUP}loss = losses.{class_name}({arguments})")


def create_epoch_step(name, loader_options, **options):
    """Return the step that creates a loader and reads 256 patches of 128 px."""
    statement = f"for batch in patch_loader(dataset, size=128, num_samples=256, {loader_options}): pass"
    return Function(f"`patch_loader`, 256 patches of 128 px{name}", statement, **options)


def create_evaluation_step(name, arguments):
    return Function(f"`evaluate`, {name}", f"evaluate({arguments}, progress=False)")


STEPS = [
    Command("`udcsit build`, from the archive", BUILD_ARGUMENTS, forms=LOCAL_FORMS, builds_dataset=True),
    Command("`udcsit build`, no change", BUILD_ARGUMENTS, forms=LOCAL_FORMS),
    Command("`udcsit build --limit 12`", "build udcsit --limit 12 -o sample", forms=LOCAL_FORMS, builds_dataset=True),
    Command(
        "`udcsit build --limit 1`",
        "build udcsit --split validation --limit 1 -o single",
        forms=LOCAL_FORMS,
        builds_dataset=True,
    ),
    Command(
        "`udcsit build --limit 1`, from an archive of 12 pairs of 448×320",
        f"build ../{SMALL_ARCHIVE_NAME} --align none {{form}} --split validation --limit 1 -o small",
        forms=LOCAL_FORMS,
        builds_dataset=True,
    ),
    Command("`udcsit build`, to the other form, 12 pairs", "build sample {other_form} -o scratch", forms=LOCAL_FORMS),
    Command("`udcsit --help`", "--help", forms=ONE_FORM),
    Command("`udcsit demo`", "demo -o scratch", forms=ONE_FORM),
    Command("`udcsit info`", "info {base}/udcsit"),
    Command("`udcsit verify`", "verify {base}/udcsit"),
    Command("`udcsit report`", "report {base}/udcsit"),
    Command("`udcsit scenes`", "scenes {base}/udcsit -o scenes.csv"),
    Command("`udcsit audit`, validation", "audit {base}/udcsit --split validation"),
    Command("`udcsit publish`, to a directory", "publish {base}/udcsit ./scratch --tag v1"),
    Command("`udcsit diff`", "diff {base}/udcsit {base}/sample"),
    Command("`udcsit export`, validation", "export {base}/udcsit --split validation -o scratch"),
    Command("`udcsit calibrate`, 3 pairs, 5 steps", "calibrate {base}/udcsit --limit 3 --steps 5"),
    Command("`udcsit simulate`, 12 pairs", "simulate sample -o twin", forms=LOCAL_FORMS, builds_dataset=True),
    Command(
        "`udcsit simulate --display`, 12 pairs",
        "simulate sample --display display.npz -o scratch",
        forms=LOCAL_FORMS,
        requires="display.npz",
    ),
    Command("`udcsit compare`, 4 pairs of each of 2 datasets", "compare {base}/sample {base}/twin --limit 4"),
    Command("`udcsit evaluate`, validation", "evaluate {base}/udcsit --json", "input.json"),
    create_evaluation_step("validation", "torch.nn.Identity(), dataset"),
    create_evaluation_step("validation, saving the predictions", "torch.nn.Identity(), dataset, save_to='results'"),
    create_evaluation_step("`Restorer`, 1 pair", "Restorer(), single"),
    create_evaluation_step(
        "the self-ensemble of one convolution, 1 pair",
        "torch.nn.Conv2d(4, 4, 3, padding=1), single, self_ensemble=True",
    ),
    create_evaluation_step("LPIPS, 1 pair of 448×320", "None, small, metrics=['lpips']"),
    create_evaluation_step(
        "a custom `Metric`, 1 pair", "None, single, metrics={'mae': Metric(torch.nn.functional.l1_loss, on='rgb')}"
    ),
    Command(
        "`udcsit evaluate --predictions`, validation",
        "evaluate {base}/udcsit --predictions results --json",
        "model.json",
        requires="results",
    ),
    Command("`udcsit evaluate --metric lpips`, 1 pair", "evaluate {base}/single --metric lpips"),
    Command(
        "`udcsit table`, 2 runs", "table a=input.json b=model.json --baseline a", forms=ONE_FORM, requires="model.json"
    ),
    Command("`udcsit figure`", "figure {base}/udcsit --id {pair_id} --predictions results", requires="results"),
    Function("`load_dataset`", "load_dataset(dataset)"),
    Function(
        "`load_dataset`, first row of a stream", "next(iter(load_dataset(dataset, split='train', streaming=True)))"
    ),
    Function("upstream `load_dataset`", "datasets.load_dataset('udcsit', cache_dir='scratch')", forms=LOCAL_FORMS),
    Function("upstream `load_from_disk`", "datasets.load_from_disk('udcsit')", forms=LOCAL_FORMS),
    Function("`filter_pairs`", "filter_pairs(ds, streak=True)", "ds = load_dataset(dataset)"),
    Function("`comparison_splits`, 12 pairs and their twin", "comparison_splits(sample, f'{base}/twin')"),
    create_epoch_step("", ""),
    create_epoch_step(", `focus`, 2 workers", "focus='flare', num_workers=2"),
    create_epoch_step(", `RandomDihedral`", "transform=transforms.RandomDihedral()"),
    create_epoch_step(", `RandomFlare`", "transform=transforms.RandomFlare('display.npz')", requires="display.npz"),
    Function("`PatchDataset`, first patch", "PatchDataset(dataset)[Patch(0, 0, 0, 128, 128)]"),
    Function("`RandomPatchSampler`, an epoch", "list(RandomPatchSampler(pairs, 128))", "pairs = PatchDataset(dataset)"),
    Function("`GridPatchSampler`, an epoch", "list(GridPatchSampler(pairs, 128))", "pairs = PatchDataset(dataset)"),
    Function(
        "`prepare_output_directory`",
        "prepare_output_directory(pathlib.Path('scratch'), pairs)",
        "pairs = PatchDataset(dataset, split='validation').pairs",
    ),
    Function("`build`, a copy of 12 pairs", "build(sample, 'scratch')", forms=LOCAL_FORMS),
    Function("`publish`, 12 pairs", "publish(sample, './scratch', tag='v1')"),
    Function("`export`, 1 pair", "export(single, 'scratch')"),
    Function("`calibrate`, 2 pairs, 1 step", "calibrate(sample, 'scratch/display.npz', limit=2, steps=1)"),
    Function("`simulate`, 1 pair", "simulate(single, 'scratch')", forms=LOCAL_FORMS),
    Function("`figure`", "figure(dataset, pair_id, 'results')", requires="results"),
    create_array_step("`table`, as LaTeX", "table('input.json').to_latex()", "", requires="input.json"),
    create_array_step("`Scores.to_json`", "scores.to_json()", "scores = evaluate(None, dataset, progress=False)"),
    create_array_step("`read_frame`", "read_frame('frame.npy')", f"{PAIR_SETUP}np.save('frame.npy', row['gt'])"),
    create_array_step("`align`", "align(row['gt'], row['lq'])"),
    create_array_step("`preview`", "preview(row)"),
    create_array_step("`render`", "render(row['gt'], row)"),
    create_array_step("`Encoding.normalize`", "encoding.normalize(row['gt'])"),
    create_array_step("`Encoding.to_linear`", "encoding.to_linear(row['gt'])"),
    create_array_step("`psnr`", "metrics.psnr(lq, gt)"),
    create_array_step("`ssim`", "metrics.ssim(lq, gt)"),
    create_array_step("`DisplayModel.from_file`", "DisplayModel.from_file('display.npz')", "", requires="display.npz"),
    create_array_step(
        "`DisplayModel.simulate_input`", "display.simulate_input(gt)", DISPLAY_SETUP, requires="display.npz"
    ),
    create_array_step("`Predictor`, `Restorer`", "Predictor(Restorer())(frame)"),
    create_array_step("`predict_tiled`, `Restorer`", "predict_tiled(Restorer(), frame, progress=False)"),
    create_batch_step("`normalize`", "transforms.normalize(raw_batch)"),
    create_batch_step("`marked` and `bayer_image`", "transforms.marked(batch, cell); transforms.bayer_image(gt, cell)"),
    create_batch_step("`dihedral`", "transforms.dihedral(batch['gt'], transpose=True, horizontal=True)"),
    create_batch_step("`InvertibleDihedral`", "transforms.InvertibleDihedral(cell, transpose=True).apply(gt)"),
    create_batch_step("`unpack` and `pack`", "transforms.pack(transforms.unpack(gt, cell), cell)"),
    create_batch_step("`reinhard` and `inverse_reinhard`", "transforms.inverse_reinhard(transforms.reinhard(gt))"),
    create_batch_step("`to_rgb`", "transforms.to_rgb(gt)"),
    create_batch_step("`to_unclipped_srgb`", "transforms.to_unclipped_srgb(gt)"),
    create_batch_step("`InputOnly`", "transforms.InputOnly(torch.sqrt)(batch)"),
    create_batch_step("`RandomMixUp`", "transforms.RandomMixUp()(batch)"),
    *map(create_loss_step, ("L1Loss", "MSELoss", "CharbonnierLoss", "FourierLoss", "SSIMLoss")),
    create_loss_step("WeightedSumLoss", "{losses.CharbonnierLoss(): 1.0, losses.FourierLoss(): 0.1}"),
    create_loss_step("PerceptualLoss", patch_count=2),
    create_array_step(
        "`Checkpoint.save` and `load`", "checkpoint.save(samples_seen=1); checkpoint.load()", CHECKPOINT_SETUP
    ),
    create_array_step(
        "`load_weights` and `get_dataset_name`",
        "checkpoints.load_weights(model, model.state_dict(), 'model.pt'); checkpoints.get_dataset_name(dataset)",
        CHECKPOINT_SETUP,
    ),
    # This changes the dataset, so it is last.
    Command(
        "`udcsit build`, applying the scenes",
        "build udcsit --annotations scenes.csv",
        forms=LOCAL_FORMS,
        requires="scenes.csv",
    ),
]
