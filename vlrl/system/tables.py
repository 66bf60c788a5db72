"""Plain-text tables."""

from collections.abc import Sequence


def table_lines(rows: Sequence[Sequence[str]], sides: str = "<>") -> list[str]:
    """`sides` aligns each column to the left (<) or the right (>). Its last one serves for any further columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    all_sides = sides.ljust(len(widths), sides[-1])
    formats = [f"{side}{width}" for side, width in zip(all_sides, widths, strict=False)]
    return ["  ".join(map(format, row, formats)).rstrip() for row in rows]


def printable(text: str) -> str:
    """The text on one line, with its control characters spelled out, so that it cannot drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
