"""Generated parts of the docs: what lies between `<!-- NAME -->` and `<!-- /NAME -->`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1] / "docs"


def filled(page: Path, parts: dict[str, str]) -> str:
    """The text of `page`, with each named part replaced."""
    text = page.read_text("utf-8")
    for name, body in parts.items():
        before, opening, rest = text.partition(f"<!-- {name} -->\n")
        _, closing, after = rest.partition(f"<!-- /{name} -->")
        if not closing:
            raise ValueError(f"{page} needs the lines <!-- {name} --> and <!-- /{name} -->")
        text = f"{before}{opening}\n{body}\n\n{closing}{after}"
    return text


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown, padded so that it reads well in a terminal too."""
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = (header, ["-" * width for width in widths], *body)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
