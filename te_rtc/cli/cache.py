"""te-rtc cache list, verify and clear."""

from collections import defaultdict
from pathlib import Path

import typer
from rich.filesize import decimal
from rich.table import Table

from te_rtc.cli.output import console, counted, failing_on
from te_rtc.core.errors import SetupError
from te_rtc.runtime.cache import Settings, folder
from te_rtc.runtime.cache.entry import Entry

app = typer.Typer(help="List, verify or clear the kernel cache.", no_args_is_help=True)


def _fault(settings: Settings, path: Path, found: Entry | None) -> str | None:
    """Why an entry would not be loaded."""
    if found is None:
        return "unreadable"
    if found.payload is None:
        return "damaged"
    return None if folder.trusts(settings, path, found) else "owned by another user"


@app.command("list")
def list_entries() -> None:
    """Count each folder's entries by kernel, architecture and NVRTC version."""
    with failing_on(SetupError, OSError):
        settings = Settings.now()
        for place in settings.folders:
            sizes = defaultdict(list)
            for file, found in folder.entries(place):
                label = _fault(settings, file.path, found) or (found and found.label)
                sizes[label or "with no label"].append(file.size)
            every = [size for each in sizes.values() for size in each]
            role = (
                "read-only" if place in settings.read_only else f"limit {decimal(settings.limit)}"
            )
            total = f"{counted(len(every), 'entry', 'entries')}, {decimal(sum(every))}"
            typer.echo(f"{place} ({role}): {total}")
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
            (file.path, _fault(settings, file.path, found))
            for place in settings.folders
            for file, found in folder.entries(place)
        ]
    bad = [f"{fault}: {path}" for path, fault in faults if fault]
    summary = f"{counted(len(faults), 'entry', 'entries')} checked, {len(bad)} bad."
    typer.echo("\n".join([*bad, summary]))
    raise typer.Exit(int(bool(bad)))


@app.command()
def clear() -> None:
    """Delete te_rtc's own files from the writable folder, and nothing else."""
    with failing_on(SetupError, OSError):
        settings = Settings.now()
        if settings.folder in settings.read_only:
            raise SetupError(f"{settings.folder} is in TE_RTC_CACHE_READ_ONLY; take it out first")
        found = [f for f in folder.files(settings.folder) if f.is_abandoned or not f.is_draft]
        sizes = [file.size for file in found if folder.remove(file)]
    deleted = counted(len(sizes), "file", "files")
    typer.echo(f"Deleted {deleted}, {decimal(sum(sizes))}, from {settings.folder}.")
    if left := len(found) - len(sizes):
        typer.echo(f"Left {counted(left, 'file', 'files')} that te_rtc may not have written.")
