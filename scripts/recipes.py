"""Compare training recipes over several seeds, and print their scores with `udcsit table`.

    python scripts/recipes.py udcsit -o recipes -- --sizes 256/16 --epochs 40 --samples 16000
    python scripts/recipes.py previews -o recipes --jobs 2 --only calibrated-twin

Each run is train.py with the options after `--`, and then those of its recipe. The runs train on the dataset's training
split or on its twins, and are scored on its real validation split. The display is calibrated on the training split.
Run it again to resume. `python scripts/benchmarks/preview_fold.py previews` builds the 50 previews as such a dataset.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from udcsit_builder import calibrate, simulate, table
from udcsit_datasets import UdcsitError

TRAIN_SCRIPT = Path(__file__).with_name("train.py")
PREVIEW_OPTIONS = "--sizes 128/3 --epochs 1 --samples 2400"
"""The default options of every run, which suit quarter-scale frames and a CPU."""
BASELINE = "uniform"
BASELINE_OPTIONS = "--focus uniform=1 --flare-weight 0 --flips --loss l1"
RECIPES = {
    BASELINE: "",
    "flare-25": "--focus uniform=3 flare=1",
    "flare-50": "--focus uniform=1 flare=1",
    "glare-50": "--focus uniform=1 glare=1",
    "shimmer-50": "--focus uniform=1 shimmer=1",
    "streak-50": "--focus uniform=1 streak=1",
    "map-weights": "--flare-weight 2",
    "flare-50-map-weights": "--focus uniform=1 flare=1 --flare-weight 2",
    "random-flare": "--flare {display}",
    "no-flips": "--no-flips",
    "l2": "--loss l2",
    "l2-flare-33": "--loss l2 --focus uniform=2 flare=1",
    "l2-flare-33-no-flips": "--loss l2 --focus uniform=2 flare=1 --no-flips",
    "l2-flare-50-no-flips": "--loss l2 --focus uniform=1 flare=1 --no-flips",
    "l2-glare-33-no-flips": "--loss l2 --focus uniform=2 glare=1 --no-flips",
    "l2-flare-33-map-weights-no-flips": "--loss l2 --focus uniform=2 flare=1 --flare-weight 1 --no-flips",
    "default-twin": "--train-on {default-twin}",
    "calibrated-twin": "--train-on {calibrated-twin}",
    "real-and-twin": "--train-on {real} {calibrated-twin}",
}
"""The options by which each recipe differs from the baseline."""


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="the directory of a dataset with training and validation splits")
    parser.add_argument("-o", "--output", type=Path, default=Path("recipes"), help="the directory of twins and runs")
    parser.add_argument("--seeds", type=int, default=3, help="the number of runs of each recipe")
    parser.add_argument("--jobs", type=int, default=1, help="the number of concurrent runs")
    parser.add_argument("--only", nargs="+", choices=RECIPES, metavar="RECIPE", help="run these and the baseline")
    parser.add_argument("options", nargs="*", help=f"options of train.py, after `--`; by default {PREVIEW_OPTIONS}")
    return parser.parse_args()


def resolve_placeholder(word, dataset, directory, seed):
    """Return the path that a word of a recipe stands for, after creating that file. Each seed has its own twins."""
    display = directory / "display.npz"
    if word in ("{display}", "{calibrated-twin}") and not display.exists():
        calibrate(dataset, display, progress=True)
    if word.endswith("-twin}"):
        output = directory / f"{word.strip('{}')}-seed{seed}"
        return simulate(dataset, output, display=display if word == "{calibrated-twin}" else None, seed=seed).output
    return {"{display}": display, "{real}": dataset}.get(word, word)


def run_training(dataset, options, checkpoint, thread_count):
    """Run train.py, which only scores a finished run again, and return the path of its scores."""
    command = [sys.executable, TRAIN_SCRIPT, dataset, *options, "--checkpoint", checkpoint]
    environment = {"OMP_NUM_THREADS": str(thread_count)} | dict(os.environ)
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    if result.returncode:
        raise UdcsitError(f"{checkpoint}: train.py failed:\n{result.stderr}")
    print(f"{checkpoint.stem}: {result.stdout.splitlines()[-1]}", file=sys.stderr, flush=True)
    return checkpoint.with_suffix(".json")


def main(args):
    names = dict.fromkeys([BASELINE, *(args.only or RECIPES)])
    thread_count = max(1, os.process_cpu_count() // args.jobs)
    runs = {name: [] for name in names}
    with ThreadPoolExecutor(args.jobs) as executor:
        for seed, name in product(range(args.seeds), names):
            words = f"{BASELINE_OPTIONS} {RECIPES[name]} --seed {seed}".split()
            recipe = [resolve_placeholder(word, args.dataset, args.output, seed) for word in words]
            options = [*(args.options or PREVIEW_OPTIONS.split()), *recipe]
            checkpoint = args.output / "runs" / f"{name}-seed{seed}.pt"
            runs[name].append(executor.submit(run_training, args.dataset, options, checkpoint, thread_count))
        try:
            scores = {name: [run.result() for run in seeds] for name, seeds in runs.items()}
        finally:
            executor.shutdown(cancel_futures=True)
    print(table(scores, metrics="psnr", groups=["All", "Inside flare"], baseline=BASELINE).to_markdown())


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (UdcsitError, OSError) as error:
        sys.exit(f"error: {error}")
