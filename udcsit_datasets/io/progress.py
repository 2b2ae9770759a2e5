"""Progress bars on stderr, with the estimated remaining time."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn

_LOG_INTERVAL_SECONDS = 20


@contextmanager
def track_progress(
    description: str, total: float, enabled: bool, transient: bool = False
) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that advances it by an amount.

    If stderr is not a terminal, a line is printed periodically instead. A `transient` bar is erased at the end.
    """
    console = Console(stderr=True, force_jupyter=False)  # A live bar in Jupyter would need ipywidgets.
    is_visible = enabled and total != 0 and (console.is_interactive or not transient)
    columns = (*Progress.get_default_columns(), TextColumn("left"))
    with Progress(*columns, console=console, disable=not is_visible, transient=transient, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        last_log_time = time.monotonic()

        def advance_progress(amount: float) -> None:
            nonlocal last_log_time
            bar.advance(task, amount)
            if enabled and not console.is_terminal and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                console.print(bar.make_tasks_table(bar.tasks))

        yield advance_progress


def iterate_with_progress[Item](
    items: Iterable[Item], description: str, total: int, enabled: bool, transient: bool = False
) -> Iterator[Item]:
    """Yield `items`, and advance a progress bar by one for each."""
    with track_progress(description, total, enabled, transient) as advance_progress:
        for item in items:
            advance_progress(1)
            yield item
