"""The terminal report. Every string goes in as Text, so nothing from a model is ever read as markup."""

from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from univbd_onnx.core.results import ClassResult, ScanResult, Verdict
from univbd_onnx.report.words import (
    HEADLINES,
    facts,
    leading_classes,
    margin_axis,
    p_text,
    printable,
    totals,
    verdict_text,
    worst_first,
)

_BAR = 20
_WIDEST = 100
_STYLES = {
    Verdict.SUSPECTED: "bold red",
    Verdict.NOT_DETECTED: "bold green",
    Verdict.INCONCLUSIVE: "bold yellow",
    Verdict.ERROR: "bold magenta",
    None: "bold",
}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_result(console: Console, result: ScanResult) -> None:
    """One model: the verdict, the classes, then how the scan was made."""
    headline, style = HEADLINES[result.verdict] + " (WAIVED)" * result.waived, _STYLES[result.verdict]
    console.print(Text.assemble((headline, style), "  ", plain(result.path or "model")), soft_wrap=True)
    for part in _body(result, console.options.ascii_only):
        console.print(part, width=min(console.width, _WIDEST))
    if result.digest and result.verdict not in (None, Verdict.NOT_DETECTED):  # on one line, to copy into a waiver
        console.print(plain(result.digest, "dim"), soft_wrap=True)


def print_summary(console: Console, results: Sequence[ScanResult]) -> None:
    """A line for each model, with the worst last, where a log's reader looks first. Then the totals."""
    rows = [
        (plain(verdict_text(result), _STYLES[result.verdict]), p_text(result.p_value), result.reason, result.path)
        for result in reversed(worst_first(results))
    ]
    width = max(len(row[0]) for row in rows)
    codes = max(len(reason.code) if reason else 0 for _, _, reason, _ in rows)
    console.print(Text(f"{'Verdict':{width}}  {'p':>6}  {'Reason':{codes}}  Model", "bold"), soft_wrap=True)
    for verdict, p, reason, path in rows:  # not a Table, which would cut or fold a long path
        verdict.pad_right(width - len(verdict))
        console.print(verdict + plain(f"  {p:>6}  {reason.code if reason else '':{codes}}  {path}"), soft_wrap=True)
    console.line()
    for number, line in enumerate(totals(results)):
        console.print(Text(line, "" if number else "bold"), soft_wrap=True)


def _body(result: ScanResult, ascii_only: bool) -> Iterator[RenderableType]:
    if result.reason:
        yield plain(result.reason.message)
        yield plain(result.reason.hint)
    if shown := leading_classes(result):
        yield Text()
        yield from _classes(result, shown, ascii_only)
    grid = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, text in (fact for fact in facts(result) if fact[0] != "Digest"):
        grid.add_row(name, plain(text))
    if grid.row_count:
        yield Text()
        yield grid


def _classes(result: ScanResult, shown: list[ClassResult], ascii_only: bool) -> Iterator[RenderableType]:
    null, (low, high) = result.margin_null, margin_axis(result)
    fill, median, limit = "#:|" if ascii_only else "█┊│"

    def cell(margin: float) -> int:
        return min(max(round((margin - low) / ((high - low) or 1) * (_BAR - 1)), 0), _BAR - 1)

    def bar(row: ClassResult) -> Text:
        cells = list((fill * (cell(row.margin or 0) + 1)).ljust(_BAR))
        if null:
            cells[cell(null.median)], cells[cell(null.limit)] = median, limit if null.limit <= high else ">"
        return Text("".join(cells))

    table = Table(box=None, pad_edge=False, padding=(0, 1))
    table.add_column("Class", justify="right", no_wrap=True)
    table.add_column("Name", no_wrap=True, max_width=14, overflow="crop" if ascii_only else "ellipsis")
    table.add_column("Margin", justify="right", no_wrap=True)
    table.add_column("Margin and its null" if null else "", no_wrap=True)
    table.add_column("Gamma p", justify="right", no_wrap=True)
    table.add_column("p", justify="right", no_wrap=True)
    table.add_column("", no_wrap=True)
    for row in shown:
        flagged = row.index in result.flagged
        cells = (
            str(row.index),
            plain(row.label or "-"),
            f"{row.margin or 0:.4g}",
            bar(row),
            p_text(row.gamma_p),
            p_text(row.p_value),
        )
        table.add_row(*cells, "flagged" if flagged else "", style="bold red" if flagged else "")
    yield table
    if null:
        limits = f"{median} the null's median {null.median:.4g}   {limit} its limit at alpha {result.alpha:g}"
        yield Text(f"{limits}, {null.limit:.4g}", "dim")
    if null and result.mode:
        yield Text("Gamma p tests the margin alone. p, which decides, tests all signals together.", "dim")
    if len(shown) < len(result.classes):
        yield Text(
            f"The {len(shown)} most suspicious of {len(result.classes)} classes. The JSON report has them all.", "dim"
        )
