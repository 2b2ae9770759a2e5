"""Run `udcsit compare` on the real previews and their two twins."""

import subprocess
import sys
import tempfile
from pathlib import Path

from _bench import build_preview_dataset
from udcsit_builder import simulate

SIMULATION_MODELS = ("feng", "scatter")


def main():
    with tempfile.TemporaryDirectory() as directory:
        real_dataset = build_preview_dataset(Path(directory))
        for model in SIMULATION_MODELS:
            simulate(real_dataset, Path(directory, model), model=model)
        command = [sys.executable, "-m", "udcsit_builder", "compare", real_dataset.name, *SIMULATION_MODELS]
        subprocess.run(command, cwd=directory)


if __name__ == "__main__":
    main()
