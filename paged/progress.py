"""The progress bar of offline work."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


def progress_bar(hidden: bool = False) -> Progress:
    """Returns a bar that draws on stderr, and only where somebody is looking."""
    console = Console(stderr=True)
    hidden = hidden or not (console.is_terminal or console.is_jupyter)
    return Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, disable=hidden)
