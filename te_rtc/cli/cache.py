"""te-rtc cache list, verify and clear."""

from collections import defaultdict

import typer
from rich.filesize import decimal
from rich.table import Table

from te_rtc.cli.output import console, counted, failing_on
from te_rtc.core.errors import SetupError
from te_rtc.runtime.cache import Settings, folder

app = typer.Typer(help="List, verify or clear the kernel cache.", no_args_is_help=True)


@app.command("list")
def list_entries() -> None:
    """Count each folder's entries by kernel, architecture and NVRTC version."""
    with failing_on(SetupError, OSError):
        settings = Settings.now()
        for place in settings.folders:
            sizes = defaultdict(list)
            for file, found in folder.entries(place):
                label = folder.fault(settings, file.path, found) or (found and found.label)
                sizes[label or "with no label"].append(file.size)
            every = [size for each in sizes.values() for size in each]
            role = (
                "read-only" if place in settings.read_only else f"limit {decimal(settings.limit)}"
            )
            total = f"{counted(len(every), 'entry', 'entries')}, {decimal(sum(every))}"
            typer.echo(
                f"{place} ({role}): {'no such folder' if settings.is_lost(place) else total}"
            )
            table = Table.grid(padding=(0, 2), pad_edge=True)
            for justify in "right", "right", "left":
                table.add_column(justify=justify)
            for label, each in sorted(sizes.items()):
                table.add_row(str(len(each)), decimal(sum(each)), label)
            console().print(table)


@app.command()
def verify() -> None:
    """Check every entry as a load would, and change nothing. Fails if any would be refused."""
    with failing_on(SetupError, OSError):
        settings = Settings.now()
        faults = [
            (file.path, folder.fault(settings, file.path, found))
            for place in settings.folders
            for file, found in folder.entries(place)
        ]
    bad = [f"{fault}: {path}" for path, fault in faults if fault]
    lost = [f"no such folder: {place}" for place in settings.folders if settings.is_lost(place)]
    summary = f"{counted(len(faults), 'entry', 'entries')} checked, {len(bad)} bad."
    typer.echo("\n".join([*lost, *bad, summary]))
    raise typer.Exit(int(bool(lost or bad)))


@app.command()
def clear() -> None:
    """Delete te_rtc's own files from the writable folder, and nothing else."""
    with failing_on(SetupError, OSError):
        settings = Settings.now()
        if settings.folder in settings.read_only:
            raise SetupError(f"{settings.folder} is in TE_RTC_CACHE_READ_ONLY; take it out first")
        found = [f for f in folder.files(settings.folder) if f.is_abandoned or not f.is_draft]
    left = {file for file in found if not folder.remove(file)}
    sizes = [file.size for file in found if file not in left]
    deleted = counted(len(sizes), "file", "files")
    typer.echo(f"Deleted {deleted}, {decimal(sum(sizes))}, from {settings.folder}.")
    if left:
        kept = counted(len(left), "file", "files")
        typer.echo(f"Left {kept} that te_rtc may not have written, or cannot delete:")
        typer.echo("\n".join(sorted(f"  {file.path}" for file in left)))
        raise typer.Exit(1)
