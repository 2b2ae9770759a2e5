"""Train a network on patches sampled by flare type, then print the per-annotation table and save it as JSON.

    python scripts/train.py udcsit-demo
    python scripts/train.py udcsit --model nets.py:uformer --sizes 256 --multiple 128 --square --protocol uformer
    torchrun --nproc-per-node 4 scripts/train.py udcsit --sizes 256/16 512/4 --epochs 90 --samples 20000 --ema --amp
    python scripts/train.py s3://bucket/udcsit@v1 --loss charbonnier amplitude=0.5 --tensorboard

Run it again to resume: it continues from the last saved step, with the same patches.
"""

import argparse
import math
import os
import runpy
import sys
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torchvision.transforms import v2

from udcsit_datasets import UdcsitError
from udcsit_datasets.scoring import PROTOCOLS
from udcsit_loaders import PatchDataset, Predictor, Restorer, evaluate, losses, patch_loader, prepare_output_directory
from udcsit_loaders.checkpoints import Checkpoint, get_dataset_name
from udcsit_loaders.transforms import RandomDihedral, RandomFlare

# The default focus, loss, flare weight and flips are the best recipe in docs/training.md.
DEFAULT_FOCUS = {"uniform": 2, "flare": 1}
DEFAULT_LOSS = {"l2": 1.0}
FLARE_MAPS = ("glare_map", "shimmer_map", "streak_map")  # --flare-weight applies to their maximum.
LOSS_FACTORIES = {
    "l1": lambda encoding: losses.L1Loss(),
    "l2": lambda encoding: losses.MSELoss(),
    "charbonnier": lambda encoding: losses.CharbonnierLoss(),
    "ssim": lambda encoding: losses.SSIMLoss(),
    "amplitude": lambda encoding: losses.FourierLoss(phase=0),
    "phase": lambda encoding: losses.FourierLoss(amplitude=0),
    "perceptual": losses.PerceptualLoss,
}
AMP_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
# A run resumes only if these options and its dataset are unchanged. Its length and its sizes may change.
FIXED_OPTIONS = ("seed", "focus", "balance", "flips", "loss", "clamp", "flare_weight", "lr", "ema", "amp", "flare")


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="a directory, a URL or a Hub repo")
    network = parser.add_mutually_exclusive_group()
    network.add_argument("--model", metavar="FILE:FACTORY", help="a function that returns a network to train")
    network.add_argument("--conditioned", action="store_true", help="condition the baseline on each pair's labels")
    parser.add_argument("--checkpoint", type=Path, help="by default, runs/<dataset>[-<factory>][-seed<seed>].pt")
    parser.add_argument("--save-every", type=int, default=200, help="the number of steps between checkpoints")
    parser.add_argument("--tensorboard", action="store_true", help="write TensorBoard logs beside the checkpoint")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the initial weights, the patches and dropout")
    add_option = parser.add_argument_group("patches").add_argument
    add_option("--sizes", type=parse_phase, nargs="+", help="SIZE[/BATCH] of each phase; by default 64 96 128")
    add_option("--batch-size", type=int, default=8, help="patches per step on each rank, in a phase without /BATCH")
    add_option("--epochs", type=int, default=6, help="over all phases, which have equal lengths")
    add_option("--samples", type=int, default=640, help="patches per epoch, over all ranks")
    add_option("--focus", type=parse_weight, nargs="+", help=f"NAME[=WEIGHT]; by default {DEFAULT_FOCUS}")
    add_option("--balance", nargs="+", help="labels whose classes are sampled equally, such as streak")
    add_option("--flips", action=argparse.BooleanOptionalAction, default=False, help="flip and transpose at random")
    add_option("--flare", metavar="DISPLAY", help="add lamps with the flare of this file from `udcsit calibrate`")
    add_option("--train-on", nargs="+", metavar="DATASET", help="train on these, such as twins; validate on `dataset`")
    add_option("--workers", type=int, default=0, help="DataLoader workers; without them, threads read ahead")
    add_option = parser.add_argument_group("optimization").add_argument
    add_option("--loss", type=parse_weight, nargs="+", help=f"NAME[=WEIGHT] of each term: {', '.join(LOSS_FACTORIES)}")
    add_option("--clamp", action="store_true", help="clamp the prediction to 0..1 before the loss")
    add_option("--flare-weight", type=float, default=0.0, help="the additional loss weight of flare pixels")
    add_option("--lr", type=float, help="the initial learning rate: 2e-3 for the baseline, otherwise 2e-4")
    add_option("--ema", type=float, nargs="?", const=0.999, default=0, help="average the weights, with this decay")
    add_option("--amp", nargs="?", const="bfloat16", choices=AMP_DTYPES, help="use mixed precision")
    add_option = parser.add_argument_group("evaluation on full frames").add_argument
    add_option("--validate-every", type=int, default=1, help="the number of epochs between validations")
    add_option("--multiple", type=int, default=32, help="pad the height and width to a multiple of this")
    add_option("--square", action="store_true", help="pad to a square")
    add_option("--tile", type=int, help="run the network on tiles of this side length")
    add_option("--protocol", choices=PROTOCOLS, default="default")
    add_option("--save-to", type=Path, help="a directory for the final validation predictions")
    parser.set_defaults(sizes=[(64, None), (96, None), (128, None)], loss=list(DEFAULT_LOSS.items()))
    return parser.parse_args()


def parse_phase(argument):
    """Split SIZE or SIZE/BATCH into (size, batch size). The batch size is None if it is omitted."""
    size, _, batch_size = argument.partition("/")
    return int(size), int(batch_size) if batch_size else None


def parse_weight(argument):
    """Split NAME or NAME=WEIGHT into (name, weight). The weight is None if it is omitted."""
    name, _, weight = argument.partition("=")
    return name.replace("none", "uniform"), float(weight) if weight else None


def resolve_options(args):
    """Expand the options' short forms in place. Raise UdcsitError for values that the library does not check."""
    minimums = {"epochs": 1, "save_every": 1, "validate_every": 1, "workers": 0, "flare_weight": 0, "lr": 1e-12}
    for name, minimum in minimums.items():
        value = getattr(args, name)
        if value is not None and not minimum <= value < math.inf:
            raise UdcsitError(f"--{name.replace('_', '-')} {value} is not valid; it must be at least {minimum}")
    if not 0 <= args.ema < 1:
        raise UdcsitError(f"--ema {args.ema} is not valid; it must be at least 0 and below 1")
    if unknown_names := dict(args.loss).keys() - LOSS_FACTORIES:
        raise UdcsitError(f"--loss {min(unknown_names)} is not valid; choose from {', '.join(LOSS_FACTORIES)}")
    if args.tensorboard and not find_spec("tensorboard"):
        raise UdcsitError("--tensorboard requires the package tensorboard; install it, or omit the option")
    if args.focus and len(args.focus) == 1 and args.focus[0][1] is None:
        args.focus.append(("uniform", None))  # A single name without a weight gets half of the patches.
    args.focus = args.focus and {name: 1.0 if weight is None else weight for name, weight in args.focus}
    args.loss = {name: 1.0 if weight is None else weight for name, weight in args.loss}
    args.sizes = [(size, args.batch_size if batch_size is None else batch_size) for size, batch_size in args.sizes]
    args.balance = args.balance and sorted(args.balance)
    args.lr = args.lr or (2e-4 if args.model else 2e-3)
    factory_suffix = f"-{args.model.rpartition(':')[2]}" if args.model else ""
    seed_suffix = f"-seed{args.seed}" if args.seed else ""
    args.checkpoint = args.checkpoint or Path(f"runs/{get_dataset_name(args.dataset)}{factory_suffix}{seed_suffix}.pt")


def initialize_device():
    """Return the device of this process. Under torchrun, also join the process group."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def select_default_focus(dataset, size):
    """Return DEFAULT_FOCUS, or None if no patch of `dataset` has flare."""
    try:
        patch_loader(dataset, size=size, focus=DEFAULT_FOCUS)
    except UdcsitError:
        return None
    return DEFAULT_FOCUS


def create_loader(args, device):
    largest_size = max(size for size, _ in args.sizes)
    paths = args.train_on or [args.dataset]
    training_data = paths[0] if len(paths) == 1 else {str(index): path for index, path in enumerate(paths)}
    transforms = [RandomFlare(args.flare)] if args.flare else []
    transforms += [RandomDihedral()] if args.flips else []
    loader = patch_loader(
        training_data,
        split="train",
        size=largest_size,
        num_samples=args.samples,
        balance=args.balance,
        focus=args.focus or select_default_focus(training_data, largest_size),
        maps=args.flare_weight > 0,
        transform=v2.Compose(transforms) if transforms else None,
        device=device,
        seed=args.seed,
        num_workers=args.workers,
    )
    for size, batch_size in args.sizes:
        loader.sampler.set_epoch(0, size=size, batch_size=batch_size)  # Raises if this phase is not valid.
    return loader


def create_model(factory_spec, channel_count, conditioned):
    """Call the factory that `factory_spec` names as FILE:FACTORY, or create the baseline if it is None."""
    if not factory_spec:
        return Restorer(channel_count, conditioned=conditioned)
    file, _, factory_name = factory_spec.rpartition(":")
    if not Path(file).is_file():
        raise UdcsitError(f"--model {factory_spec}: expected FILE:FACTORY, where FILE is an existing Python file")
    sys.path.insert(0, str(Path(file).resolve().parent))  # Lets the file import modules from its own directory.
    factory = runpy.run_path(file).get(factory_name)
    model = factory() if callable(factory) else None
    if not isinstance(model, torch.nn.Module):
        raise UdcsitError(f"{file} must define a function or class {factory_name}() that returns a torch.nn.Module")
    return model


def validate_evaluation(predictor, args):
    """Fail before training if the final evaluation would: run the network on a full frame, and check --save-to."""
    try:
        evaluate(predictor, args.dataset, split="validation[:1]", protocol=args.protocol, progress=False)
    except (RuntimeError, AssertionError) as error:
        notes = " ".join(getattr(error, "__notes__", ()))
        raise UdcsitError(f"the network fails on a validation frame: {error}. {notes}") from error
    if args.save_to:
        prepare_output_directory(args.save_to, PatchDataset(args.dataset, split="validation").pairs)


def create_checkpoint(args, components, encoding, predictor_options, revision):
    config = {f"--{name.replace('_', '-')}": getattr(args, name) for name in FIXED_OPTIONS}
    config["--train-on"] = args.train_on and [get_dataset_name(path) for path in args.train_on]
    metadata = {  # restore.py reads these.
        "factory": str(Path.cwd() / args.model) if args.model else None,
        "conditioned": args.conditioned,
        "running": predictor_options,
        "encoding": asdict(encoding),
    }
    return Checkpoint(args.checkpoint, components, {"dataset revision": revision} | config, metadata)


def update_ema(ema, model, max_decay):
    """Add the weights of `model` to their moving average. The decay starts low, so that it suits a short run too."""
    update_count = int(ema.n_averaged)
    ema.multi_avg_fn = get_ema_multi_avg_fn(min(max_decay, (update_count + 1) / (update_count + 10)))
    ema.update_parameters(model)


def create_summary_writer(args, samples_seen):
    """Return a TensorBoard writer, which hides what an interrupted run logged after its last checkpoint."""
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(args.checkpoint.with_suffix(".tensorboard"), purge_step=samples_seen + 1)


def main(args):
    resolve_options(args)
    device = initialize_device()
    loader = create_loader(args, device)
    sampler = loader.sampler
    encoding = loader.dataset.encoding
    is_main_process = sampler.rank == 0

    torch.manual_seed(args.seed)
    model = create_model(args.model, len(encoding.black_level), args.conditioned).to(device)
    ema = AveragedModel(model) if args.ema else None
    scored_model = ema.module if ema else model
    predictor_options = {"multiple": args.multiple, "square": args.square, "tile": args.tile}
    predictor = Predictor(scored_model, **predictor_options)
    validate_evaluation(predictor, args)
    score_model = partial(evaluate, ds=args.dataset, split="validation", protocol=args.protocol)
    input_scores = score_model(None, device=device, progress=False)

    loss_terms = {LOSS_FACTORIES[name](encoding): weight for name, weight in args.loss.items()}
    compute_loss = losses.WeightedSumLoss(loss_terms, clamp=args.clamp).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    scaler = torch.amp.GradScaler(device.type, enabled=args.amp == "float16")
    components = {"model": scored_model, "optimizer": optimizer, "scaler": scaler}
    if ema:
        components |= {"ema": ema, "training_model": model}
    checkpoint = create_checkpoint(args, components, encoding, predictor_options, input_scores.revision)
    samples_seen = checkpoint.load()  # over all epochs and ranks
    total_samples = args.epochs * args.samples
    if samples_seen and is_main_process:
        print(f"Resuming {args.checkpoint} after {samples_seen} of {total_samples} patches", flush=True)
    writer = create_summary_writer(args, samples_seen) if args.tensorboard and is_main_process else None
    training_model = model
    if dist.is_initialized():
        # Many published networks have layers that their forward pass never uses.
        training_model = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=bool(args.model))

    def log_scores(scores):
        if is_main_process:
            print(f"validation, {samples_seen} patches: PSNR {scores.psnr:.2f} dB, SSIM {scores.ssim:.4f}", flush=True)
        if writer:
            for metric in scores.metrics:
                writer.add_scalar(f"validation/{metric}", scores.mean(metric), samples_seen)

    for epoch in range(samples_seen // args.samples, args.epochs):
        size, batch_size = args.sizes[epoch * len(args.sizes) // args.epochs]
        sampler.set_epoch(epoch, start=samples_seen % args.samples, size=size, batch_size=batch_size)
        for step, batch in enumerate(loader, start=1):
            optimizer.param_groups[0]["lr"] = args.lr / 2 * (1 + math.cos(math.pi * samples_seen / total_samples))
            torch.manual_seed(hash((args.seed, samples_seen, sampler.rank)))  # Makes dropout resume exactly too.
            inputs = (batch["lq"], batch) if getattr(model, "conditioned", False) else (batch["lq"],)
            with torch.autocast(device.type, AMP_DTYPES.get(args.amp), enabled=bool(args.amp)):
                outputs = training_model(*inputs)
            weight = None
            if args.flare_weight:
                weight = 1 + args.flare_weight * torch.stack([batch[name] for name in FLARE_MAPS]).amax(0)
            loss = compute_loss(outputs, batch["gt"], weight)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if ema:
                update_ema(ema, model, args.ema)

            samples_seen = min(samples_seen + len(batch["id"]) * sampler.num_replicas, (epoch + 1) * args.samples)
            if writer and step % 10 == 1:  # Reading the loss waits for the device.
                writer.add_scalar("train/loss", loss.item(), samples_seen)
                writer.add_scalar("train/lr", optimizer.param_groups[0]["lr"], samples_seen)
            if is_main_process and (step % args.save_every == 0 or step == len(loader)):
                checkpoint.save(samples_seen)
                print(f"epoch {epoch}, {size} px, {samples_seen} patches: loss {loss.item():.6f}", flush=True)
        if (epoch + 1) % args.validate_every == 0 and epoch + 1 < args.epochs:
            log_scores(score_model(predictor, progress=False))

    scores = score_model(predictor, save_to=args.save_to)
    if scores.revision != input_scores.revision:
        raise UdcsitError(f"the dataset's revision changed from {input_scores.revision} to {scores.revision}")
    log_scores(scores)
    if writer:
        writer.close()
    if is_main_process:
        args.checkpoint.with_suffix(".json").write_text(scores.to_json(), "utf-8")
        print(f"{scores}\nPSNR: {input_scores.psnr:.2f} dB for the input, {scores.psnr:.2f} dB restored")
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (UdcsitError, OSError) as error:
        sys.exit(f"error: {error}")
