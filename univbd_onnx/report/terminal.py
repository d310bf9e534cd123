"""The terminal report. Every string goes in as Text, so nothing from a model is ever read as markup."""

import math
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from univbd_onnx.core.results import ScanResult, Verdict
from univbd_onnx.report import summary, words
from univbd_onnx.report.chart import Chart, Row, chart
from univbd_onnx.report.text import p_text, printable

_HALF_BAR = 8
_WIDEST, _WIDEST_FINDING = 100, 26
_BESIDE_NAME, _NARROWEST_NAME = 61, 12  # columns that the rest of the chart needs, and that a class keeps
_STYLES = {
    Verdict.SUSPECTED: "bold red",
    Verdict.NOT_DETECTED: "bold green",
    Verdict.INCONCLUSIVE: "bold yellow",
    Verdict.ERROR: "bold magenta",
    None: "bold",
}


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def print_result(console: Console, result: ScanResult, brief: bool = False) -> None:
    """One model: the verdict and the evidence and, unless it is to be brief, the classes and how the scan was made."""
    headline = Text(summary.headline(result), _style(result))
    console.print(Text.assemble(headline, "  ", plain(result.path or "model")), soft_wrap=True)
    width = min(console.width, _WIDEST)
    for part in _in_brief(result) if brief else _in_full(result, width, console.options.ascii_only):
        console.print(part, width=width)
    if result.digest and result.verdict not in (None, Verdict.NOT_DETECTED):  # on one line, to copy into a waiver
        console.print(plain(result.digest, "dim"), soft_wrap=True)


def print_lines(console: Console, results: Sequence[ScanResult], heading: bool = False) -> None:
    """A line for each model, with the worst last, where a log's reader looks first."""
    rows = [[Text(name, "bold") for name in ("Verdict", "p", "Finding", "Model")]] * heading
    for result in reversed(summary.worst_first(results)):
        verdict, finding = plain(summary.verdict_text(result), _style(result)), plain(summary.finding(result))
        if finding.cell_len > _WIDEST_FINDING:
            finding.truncate(_WIDEST_FINDING - 3)
            finding.append("...")
        rows.append([verdict, Text(p_text(result.p_value)), finding, plain(result.path or "model")])
    for column in range(3):  # not a Table, which would cut or fold a long path
        width = max((row[column].cell_len for row in rows), default=0)
        for row in rows:
            row[column].align("right" if column == 1 else "left", width)
    for row in rows:
        console.print(Text("  ").join(row), soft_wrap=True)


def print_summary(console: Console, results: Sequence[ScanResult], brief: bool) -> None:
    """A line for each model, the totals, and what to do about the suspected ones."""
    print_lines(console, results, heading=True)
    console.line()
    for number, line in enumerate(summary.totals(results)):
        console.print(Text(line, "" if number else "bold"))
    suspected = [each for each in results if each.verdict == Verdict.SUSPECTED and not each.waived]
    for hint in dict.fromkeys(each.reason.hint for each in suspected if each.reason):
        console.print(plain(hint))
    if brief:
        console.print(Text("--verbose prints every model in full, and -o FILE.html also shows pictures.", "dim"))


def _style(result: ScanResult) -> str:
    return _STYLES[Verdict.INCONCLUSIVE if result.near_miss else result.verdict]


def _in_full(result: ScanResult, width: int, ascii_only: bool) -> Iterator[RenderableType]:
    if result.reason:
        yield from map(plain, (result.reason.message, result.reason.hint))
    drawn, has_examples = chart(result), result.evidence is not None and bool(result.evidence.examples)
    where = [("To see it", "add -o FILE.html or --triggers DIR, for pictures before and after")] * has_examples
    blocks: tuple[list[RenderableType], ...] = (
        _grid([*words.outcome(result), *words.suspect_files(result)]),
        [_table(drawn, width, ascii_only), Text(drawn.legend, "dim")] if drawn else [],
        _grid([*words.signs(result), *words.trigger(result), *where]),
        _grid(fact for fact in words.circumstances(result) if fact[0] != "Digest"),
    )
    for block in filter(None, blocks):
        yield from (Text(), *block)


def _in_brief(result: ScanResult) -> Iterator[RenderableType]:
    """The advice for a suspected model is left to the summary, since it is much the same for all."""
    if result.reason:
        yield plain(result.reason.message)
        if result.verdict in (Verdict.ERROR, Verdict.INCONCLUSIVE):
            yield plain(result.reason.hint)
    remarks = (fact for fact in words.circumstances(result) if fact[0] in ("Export", "Note"))
    yield from _grid([*words.outcome(result), *words.suspect_files(result), *words.trigger(result), *remarks])


def _grid(facts: Iterable[tuple[str, str]]) -> list[RenderableType]:
    grid = Table.grid(Column(style="bold", no_wrap=True, min_width=12), Column(overflow="fold"), padding=(0, 1))
    last = ""
    for name, text in facts:
        grid.add_row("" if name == last else name, plain(text))
        last = name
    return [grid] if grid.row_count else []


def _table(drawn: Chart, width: int, ascii_only: bool) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    room = max(width - _BESIDE_NAME, _NARROWEST_NAME)
    table.add_column("Class", no_wrap=True, max_width=room, overflow="crop" if ascii_only else "ellipsis")
    table.add_column("Suspicion", no_wrap=True)
    table.add_column("p", justify="right", no_wrap=True)
    table.add_column("", no_wrap=True)
    for name in drawn.columns:
        table.add_column(name, justify="right", no_wrap=True)
    digits = max(len(str(row.index)) for row in drawn.rows)
    for row in drawn.rows:
        cells = plain(f"{row.index:>{digits}} {row.label}"), _bar(row, ascii_only), row.p_value, "flagged" * row.flagged
        table.add_row(*cells, *row.numbers, style="bold red" if row.flagged else "")
    return table


def _bar(row: Row, ascii_only: bool) -> str:
    fill, line = "#|" if ascii_only else "█│"
    cells = (fill * (math.ceil if row.flagged else math.floor)(row.length * _HALF_BAR)).ljust(2 * _HALF_BAR)
    return cells[:_HALF_BAR] + line + cells[_HALF_BAR:]
