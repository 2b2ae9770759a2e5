"""Measure `patch_loader(device=...)` against `.to(device)`, and `evaluate` on the device against scoring on the CPU.

Usage: python scripts/benchmarks/bench_device.py DATASET --device cuda

DATASET is a built dataset with a train split and a validation split. The script needs only the loaders, and also runs
on Python 3.12.
"""

import argparse
import statistics
import time
from functools import partial

import numpy as np
import torch

from udcsit_loaders import Restorer, evaluate, patch_loader

WARMUP_BATCH_COUNT = 10
PROTOCOLS = ("default", "discnet", "uformer", "ecfnet", "sfim", "alignformer")
"""One protocol for each distinct set of rules."""


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--size", type=int, default=256, help="the side length of a patch")
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--batches", type=int, default=200, help="the number of timed batches per round")
    parser.add_argument("--rounds", type=int, default=3, help="the number of rounds, whose median is printed")
    parser.add_argument("--workers", type=int, default=4, help="the worker count of one `.to(device)` loop; 0 omits it")
    parser.add_argument("--split", default="validation", help="the split to score, such as validation[:20]")
    return parser.parse_args()


def synchronize_device(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_call(function, device):
    """Return the seconds until the device has finished the work of `function`."""
    synchronize_device(device)
    start = time.perf_counter()
    function()
    synchronize_device(device)
    return time.perf_counter() - start


def measure_interleaved(measurements, round_count):
    """Return the median result of each function. The calls alternate, so that all run under the same machine load."""
    rounds = [{name: measure() for name, measure in measurements.items()} for _ in range(round_count)]
    return {name: statistics.median(results[name] for results in rounds) for name in measurements}


def iterate_batches(args, **options):
    """Yield (lq, gt) on the device. If the loader has moved them, `to` does nothing."""
    sample_count = (WARMUP_BATCH_COUNT + args.batches) * args.batch_size
    loader = patch_loader(args.dataset, size=args.size, batch_size=args.batch_size, num_samples=sample_count, **options)
    is_pinned = options.get("pin_memory", False)
    for batch in loader:
        yield batch["lq"].to(args.device, non_blocking=is_pinned), batch["gt"].to(args.device, non_blocking=is_pinned)


def measure_step_seconds(create_batches, run_step, args):
    """Return the mean seconds per iteration of a loop that calls `run_step`, without its start and its shutdown."""
    for index, batch in enumerate(create_batches(), start=1):
        run_step(*batch)
        if index == WARMUP_BATCH_COUNT:
            synchronize_device(args.device)
            start = time.perf_counter()
        elif index == WARMUP_BATCH_COUNT + args.batches:
            synchronize_device(args.device)
            duration = time.perf_counter() - start
    return duration / args.batches


def create_training_step(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def run_training_step(lq, gt):
        optimizer.zero_grad()
        torch.nn.functional.l1_loss(model(lq), gt).backward()
        optimizer.step()

    return run_training_step


def benchmark_loading(args, model, resident_batch):
    """Print each loop's rate without a model, and how much longer its training step is than on a resident batch."""
    options_by_loop = {"patch_loader(device=)": {"device": args.device}, ".to(device)": {}}
    if args.workers:
        worker_options = {"num_workers": args.workers, "pin_memory": args.device.type == "cuda"}
        options_by_loop[f".to(device), {args.workers} workers, pinned"] = worker_options
    loops = {name: partial(iterate_batches, args, **options) for name, options in options_by_loop.items()}
    resident_loop = {"resident": lambda: [resident_batch] * (WARMUP_BATCH_COUNT + args.batches)}

    def measure_loops(loops, run_step):
        measurements = {name: partial(measure_step_seconds, loop, run_step, args) for name, loop in loops.items()}
        return measure_interleaved(measurements, args.rounds)

    loading_seconds = measure_loops(loops, lambda lq, gt: None)
    step_seconds = measure_loops(loops | resident_loop, create_training_step(model))
    resident_seconds = step_seconds["resident"]
    print(f"\nBatches of {args.batch_size} patches of {args.size} px.")
    print(f"A training step on a batch that is already on the device takes {1000 * resident_seconds:.2f} ms.")
    print(f"{'':34}{'batches/s':>10}{'wait per step':>16}{'of the step':>13}")
    for name in loops:
        wait_seconds = step_seconds[name] - resident_seconds
        wait_fraction = wait_seconds / resident_seconds
        print(f"{name:34}{1 / loading_seconds[name]:10.1f}{1000 * wait_seconds:13.2f} ms{wait_fraction:13.1%}")


def compute_max_difference(scores, expected_scores):
    """Return the largest difference of any metric on any pair. It is NaN if only one of two values is."""
    values, expected = (np.array(list(run.per_pair["model"].values())) for run in (scores, expected_scores))
    is_different = ~np.isclose(values, expected, rtol=0, atol=0, equal_nan=True)
    return np.abs(values[is_different] - expected[is_different]).max(initial=0)


def benchmark_scoring(args, model):
    """Print the seconds per pair and the score difference. The model runs on the device in both cases."""
    run_evaluation = partial(evaluate, ds=args.dataset, split=args.split, progress=False)

    def create_evaluations(predict, **options):
        return {
            "device": partial(run_evaluation, predict, device=args.device, **options),
            "cpu": partial(run_evaluation, lambda lq: predict(lq.to(args.device)), device="cpu", **options),
        }

    # A product is the same on every run, so any difference in its scores is due to the scoring.
    evaluations_by_row = {
        f"1.1 × input, {protocol}": create_evaluations(lambda lq: 1.1 * lq, protocol=protocol) for protocol in PROTOCOLS
    }
    evaluations_by_row["Restorer, default"] = create_evaluations(model)
    print(f"\nevaluate on {args.split}, in seconds per pair.")
    print(f"{'':34}{'on ' + str(args.device):>10}{'on the CPU':>16}{'max difference':>16}")
    for name, evaluations in evaluations_by_row.items():
        scores = evaluations["device"]()
        difference = compute_max_difference(scores, evaluations["cpu"]())
        pair_count = len(scores.per_pair["model"]["psnr"])
        measurements = {key: partial(time_call, function, args.device) for key, function in evaluations.items()}
        seconds = measure_interleaved(measurements, args.rounds)
        print(f"{name:34}{seconds['device'] / pair_count:10.4f}{seconds['cpu'] / pair_count:16.4f}{difference:16.1e}")


def main(args):
    device_name = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device
    print(f"{device_name}, torch {torch.__version__}")
    resident_batch = next(iterate_batches(args))
    torch.manual_seed(0)
    model = Restorer(resident_batch[0].shape[1]).to(args.device)
    benchmark_loading(args, model, resident_batch)
    benchmark_scoring(args, model)


if __name__ == "__main__":
    main(parse_arguments())
