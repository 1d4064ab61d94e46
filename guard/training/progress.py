"""Progress bars and lines. They go to standard error, which leaves standard output to the program."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from guard.text import printable_lines


@contextmanager
def progress_bar(title: str, total: int, show: bool) -> Iterator[Callable[..., None]]:
    """Draw a bar while the block runs, if there is a screen. Yields ``advance(steps=1, note="")``."""
    console = Console(stderr=True) if show else None
    if console is None or not (console.is_terminal or console.is_jupyter):
        yield lambda steps=1, note="": None
        return
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total, note="")
        yield lambda steps=1, note="": bar.update(task, advance=steps, note=note)


def say(text: str) -> None:
    """Print one line, as plain text."""
    Console(stderr=True).print(
        printable_lines(text), markup=False, highlight=False, emoji=False, soft_wrap=True
    )


def format_logs(logs: Mapping[str, float]) -> str:
    return " - ".join(f"{name}: {value:.4g}" for name, value in logs.items())
