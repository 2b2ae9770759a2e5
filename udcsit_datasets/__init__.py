"""Loading, label filters, comparison splits, visualization and scores. Never imports torch."""

from typing import TYPE_CHECKING, Any

from . import metrics
from .comparison import comparison_splits
from .errors import DatasetNotFoundError, UdcsitError
from .format.encoding import Encoding
from .image.visualization import preview, render
from .loading import filter_pairs, load_dataset
from .scoring import Scores

if TYPE_CHECKING:
    from .image.display import DisplayModel
else:

    def __getattr__(name: str) -> Any:
        """Import `DisplayModel` on first access, since it needs OpenCV."""
        if name != "DisplayModel":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .image.display import DisplayModel

        return DisplayModel


__all__ = [
    "DatasetNotFoundError",
    "DisplayModel",
    "Encoding",
    "Scores",
    "UdcsitError",
    "comparison_splits",
    "filter_pairs",
    "load_dataset",
    "metrics",
    "preview",
    "render",
]
