"""Build the 50 previews with a third of their scenes as the validation split, for scripts/recipes.py."""

import argparse
import shutil
import tempfile
from pathlib import Path

from _bench import build_preview_fold

FOLD_COUNT = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the dataset's directory, which must not exist")
    parser.add_argument("--fold", type=int, choices=range(FOLD_COUNT), default=2, help="which third to hold out")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(build_preview_fold(Path(directory), args.fold, FOLD_COUNT), args.output, symlinks=True)


if __name__ == "__main__":
    main()
