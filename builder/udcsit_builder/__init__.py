"""The dataset builder, which aligns pairs, writes them to shards and publishes revisions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from udcsit_datasets.format.manifest import Credit, LeftOut
    from udcsit_datasets.scoring.score_table import ScoreTable, TableEntry

    from .alignment.api import align
    from .alignment.result import Alignment
    from .commands.build import build
    from .commands.calibrate import Calibration, calibrate
    from .commands.export import export
    from .commands.figure import figure
    from .commands.publish import publish
    from .commands.read_frame import read_frame
    from .commands.simulate import simulate
    from .commands.table import table
    from .pipeline.summary import Changes, Summary
    from .publishing.release import Publication
    from .sources.model import Frame

__all__ = [
    "Alignment",
    "Calibration",
    "Changes",
    "Credit",
    "Frame",
    "LeftOut",
    "Publication",
    "ScoreTable",
    "Summary",
    "TableEntry",
    "align",
    "build",
    "calibrate",
    "export",
    "figure",
    "publish",
    "read_frame",
    "simulate",
    "table",
]

# These names are imported on first access, so that the command line starts without their dependencies.
_LAZY_NAME_MODULES = {
    "Alignment": ".alignment.result",
    "Calibration": ".commands.calibrate",
    "Changes": ".pipeline.summary",
    "Credit": "udcsit_datasets.format.manifest",
    "Frame": ".sources.model",
    "LeftOut": "udcsit_datasets.format.manifest",
    "Publication": ".publishing.release",
    "ScoreTable": "udcsit_datasets.scoring.score_table",
    "Summary": ".pipeline.summary",
    "TableEntry": "udcsit_datasets.scoring.score_table",
    "align": ".alignment.api",
    "build": ".commands.build",
    "calibrate": ".commands.calibrate",
    "export": ".commands.export",
    "figure": ".commands.figure",
    "publish": ".commands.publish",
    "read_frame": ".commands.read_frame",
    "simulate": ".commands.simulate",
    "table": ".commands.table",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


# A type checker that saw `__getattr__` would accept any misspelled name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY_NAME_MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = import_module(_LAZY_NAME_MODULES[name], __name__)
        return getattr(module, name)
