"""The fixtures in `tests/released`, and the input from which `tests/released/make.py` generates them."""

import tarfile
from dataclasses import dataclass
from pathlib import Path

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "released"
SOURCE_SIZE = (72, 72)
TRUE_SHIFTS = {1: (2, -1), 2: (0, 3), 3: (-2, 2), 4: (1, 1), 5: (-1, 0)}


@dataclass(frozen=True)
class ReleasedFixture:
    """An archive of the simulated source `captures`, the dataset `udcsit`, and the lab storage `lab` with v1 and v2."""

    format_version: int
    commit: str
    compact: bool = False

    @property
    def name(self):
        return f"format{self.format_version}-{'compact' if self.compact else 'plain'}"

    @property
    def archive_path(self):
        return FIXTURE_DIRECTORY / f"{self.name}.tar.xz"

    def extract_files(self, directory):
        with tarfile.open(self.archive_path) as archive:
            archive.extractall(directory, filter="data")


FORMAT_1 = ReleasedFixture(1, "74f4c1ae184c7e671c0f5a8c1b90839c1f4d94af")
"""Format 1 has no compact form."""
FORMAT_2 = ReleasedFixture(2, "91f32347def46f519b4e73ebf659f27072a7530a")
RELEASED_FIXTURES = [FORMAT_1, FORMAT_2, ReleasedFixture(2, FORMAT_2.commit, compact=True)]
