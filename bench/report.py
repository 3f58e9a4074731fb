"""Prints results as a Markdown table, row by row as they are measured."""

from collections.abc import Iterable

Row = dict[str, str | float]


def _cell(column: str, value: str | float) -> str:
    if isinstance(value, str):
        return value
    if "share" in column.split("_"):
        return f"{value:.0%}"
    if "ratio" in column:
        return f"{value:.2f}×"
    return f"{value:.0f}" if value >= 1000 else f"{value:.3g}"


def print_table(rows: Iterable[Row]) -> list[Row]:
    printed: list[Row] = []
    for row in rows:
        widths = [48, *(max(len(column), 6) for column in list(row)[1:])]
        lines = [[_cell(column, value) for column, value in row.items()]]
        if not printed or list(printed[-1]) != list(row):
            lines[:0] = [[c.replace("_", " ") for c in row], ["-" * width for width in widths]]
            print()
        for line in lines:
            print("| " + " | ".join(map(str.ljust, line, widths)) + " |", flush=True)
        printed.append(row)
    return printed
