"""Tables for a terminal or a Markdown page, and progress lines."""

import re
import sys
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")


def table(headers: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """Aligned columns: the first `left` of them hold text, and the others numbers."""
    lines = [headers, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def markdown_text(text: str) -> str:
    return re.sub(r"([|<*\\\[`])", r"\\\1", text)


def markdown_table(headers: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1) -> str:
    rule = ["---" if index < left else "--:" for index in range(len(headers))]
    lines = [[markdown_text(cell) for cell in line] for line in (headers, *rows)]
    lines.insert(1, rule)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def with_progress(items: Sequence[Item]) -> Iterator[Item]:
    """Name each item on stderr as its turn comes."""
    for number, item in enumerate(items, 1):
        print(f"[{number}/{len(items)}] {item}", file=sys.stderr, flush=True)
        yield item
