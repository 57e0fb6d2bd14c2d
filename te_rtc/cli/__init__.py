"""The te-rtc command."""

from pathlib import Path
from typing import Annotated, NoReturn

import typer
from rich.console import Console

from te_rtc.cli import info
from te_rtc.cli.demo import report, text
from te_rtc.core.errors import CudaError, SetupError

app = typer.Typer(
    help="Transformer Engine's FP8 kernels, compiled at run time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _console() -> Console:
    """Prints text as it is: paths and advice such as '.[cu12]' are no markup."""
    return Console(markup=False, emoji=False, highlight=False)


def _fail(error: Exception) -> NoReturn:
    typer.echo(f"error: {error}", err=True)
    raise typer.Exit(1)


@app.command("demo")
def _demo(
    text_file: Annotated[
        Path | None,
        typer.Argument(help="The text to learn; by default the Python language reference."),
    ] = None,
) -> None:
    """Train a byte-level language model in BF16 and in FP8, and compare loss and speed."""
    try:
        corpus = text.read(text_file)
    except ValueError as error:
        _fail(error)
    try:
        report.run(corpus, str(text_file or "the Python language reference"), _console())
    except (SetupError, CudaError) as error:
        _fail(error)


@app.command("info")
def _info() -> None:
    """Show the GPUs and their features, the library versions and the kernel cache."""
    info.show(_console())


def main() -> None:
    app(prog_name="te-rtc")
