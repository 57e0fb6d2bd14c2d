"""The te-rtc command."""

from pathlib import Path
from typing import Annotated

import typer

from te_rtc.cli import cache, info
from te_rtc.cli.demo import report, text
from te_rtc.cli.output import console, failing_on
from te_rtc.cli.precompile.command import precompile
from te_rtc.core.errors import CudaError, SetupError

app = typer.Typer(
    help="Transformer Engine's FP8 kernels, compiled at run time.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's table cuts long flags short
)
app.command()(precompile)
app.add_typer(cache.app, name="cache")


@app.command("demo")
def _demo(
    text_file: Annotated[
        Path | None,
        typer.Argument(help="The text to learn; by default the Python language reference."),
    ] = None,
) -> None:
    """Train a byte-level language model in BF16 and in FP8, and compare loss and speed."""
    with failing_on(ValueError):
        corpus = text.read(text_file)
    with failing_on(SetupError, CudaError):
        report.run(corpus, str(text_file or "the Python language reference"), console())


@app.command("info")
def _info() -> None:
    """Show the GPUs and their features, the library versions and the kernel cache."""
    info.show(console())


def main() -> None:
    app(prog_name="te-rtc")
