"""The chart of the classes. It shows what decides: a bar passes the line exactly if its class is flagged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from univbd_onnx.core.results import ClassResult, ScanResult
from univbd_onnx.report.text import p_text

_MOST_ROWS, _LEADING_ROWS = 20, 10
_LEAST_PAST = 0.1  # how far a flagged bar passes the line, so that one can see that it does
_COLUMNS = {  # the field, and what it is
    "Score": ("score", "Score weighs all signs of a backdoor, and p comes from it."),
    "Margin": ("margin", "Margin is the largest lead over the other classes that was found."),
    "Gamma p": ("gamma_p", "Gamma p tests the margin alone, and decides nothing."),
}


@dataclass(frozen=True)
class Row:
    """`length` is on a logarithmic scale from 0 to 2, with the line at 1."""

    index: int
    label: str
    length: float
    p_value: str
    flagged: bool
    numbers: list[str]


@dataclass(frozen=True)
class Chart:
    rows: list[Row]
    columns: list[str]  # the headings of each row's `numbers`
    legend: str


def chart(result: ScanResult) -> Chart | None:
    """The most suspicious classes first: all of them, unless they are many."""
    if result.p_value is None or not result.classes:
        return None
    ranked = sorted(result.classes, key=lambda each: _rank(result, each))
    most = _MOST_ROWS if len(ranked) <= _MOST_ROWS else _LEADING_ROWS
    shown = ranked[: max(most, len(result.flagged))]
    columns = [name for name, (key, _) in _COLUMNS.items() if any(getattr(each, key) is not None for each in shown)]
    if result.method == "univbd":  # its gamma test is the one that decides
        columns = [name for name in columns if name != "Gamma p"]
    rows = [_row(result, each, columns) for each in shown]
    return Chart(rows, columns, " ".join(_legend(result, len(rows), columns)))


def _rank(result: ScanResult, each: ClassResult) -> tuple[float, ...]:
    p_value = 1 if each.p_value is None else each.p_value
    return each.index not in result.flagged, p_value, each.screened_out, -(each.score or 0), -(each.margin or 0)


def _row(result: ScanResult, each: ClassResult, columns: list[str]) -> Row:
    flagged = each.index in result.flagged
    length = 0 if each.p_value is None else abs(math.log(max(each.p_value, 1e-300), result.alpha))
    # The published test flags one class at most, whatever the p-values of the rest.
    length = min(max(length, 1 + _LEAST_PAST), 2) if flagged else min(length, 1)
    numbers = {"Score": _number(each.score), "Margin": _number(each.margin), "Gamma p": p_text(each.gamma_p)}
    return Row(each.index, each.label or "", length, p_text(each.p_value), flagged, [numbers[name] for name in columns])


def _number(value: float | None) -> str:
    """At most seven characters."""
    return "-" if value is None else f"{value:.1f}" if abs(value) < 9999 else f"{value:.0e}"


def _legend(result: ScanResult, shown: int, columns: list[str]) -> Iterator[str]:
    yield f"A bar that passes the line is flagged: its p is at most alpha, {result.alpha:g}."
    if result.method == "univbd":
        yield "p is the published gamma test, which can flag only the largest margin."
    else:
        yield "p is the chance that a clean model has a class as suspicious."
    yield from (_COLUMNS[name][1] for name in columns)
    if shown < len(result.classes):
        yield f"These are the {shown} most suspicious of {len(result.classes):,} classes; the JSON report has all."
