"""The report's plots of the alignment measurements. Each is a separate image, so that they wrap on a narrow screen."""

import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any


def render_plots(cards: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Plot the cards' shifts, residuals and confidences, and return a Base64 PNG for each plot title."""
    from matplotlib.figure import Figure

    figures: dict[str, Figure] = {}

    def create_axes(title: str, x_label: str, y_label: str) -> Any:
        figures[title] = Figure(figsize=(3.2, 2.8))
        return figures[title].add_axes((0.21, 0.17, 0.75, 0.72), title=title, xlabel=x_label, ylabel=y_label)

    def collect_values(field: str) -> list[Any]:
        return [card[field] for card in cards if card.get(field) is not None]

    def encode_png(figure: Figure) -> str:
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=200)
        return b64encode(buffer.getvalue()).decode()

    shifts = collect_values("shift")
    shift_axes = create_axes("Measured shift", "dx (px)", "dy (px)")
    shift_axes.scatter([dx for _, dx in shifts], [dy for dy, _ in shifts], s=10, alpha=0.6)
    shift_axes.invert_yaxis()

    residual_axes = create_axes("Residual misalignment", "px", "pairs")
    residual_axes.hist(collect_values("residual"), bins=24, histtype="stepfilled")

    confidence_axes = create_axes("Confidence", "0.5 is chance", "pairs")
    confidence_axes.hist(collect_values("confidence"), bins=40, range=(0, 1), histtype="stepfilled")
    return {title: encode_png(figure) for title, figure in figures.items()}
