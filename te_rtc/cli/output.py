"""How the commands print, and how they fail."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console


def console() -> Console:
    """Prints text as it is: paths and advice such as '.[cu12]' are no markup."""
    return Console(markup=False, emoji=False, highlight=False)


@contextmanager
def failing_on(*kinds: type[Exception]) -> Iterator[None]:
    """Turns these errors, which the user can mend, into one line and the exit status 1."""
    try:
        yield
    except kinds as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def counted(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"
