"""The terminal report. Every string goes in as Text, so nothing from a model is ever read as markup."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from univbd_onnx.results import ClassResult, MarginNull, ScanResult, Verdict

_MOST_ROWS, _LEADING_ROWS = 20, 10
_BAR = 20
_WIDEST = 100
_HEADLINES = {
    Verdict.SUSPECTED: ("BACKDOOR SUSPECTED", "bold red"),
    Verdict.NOT_DETECTED: ("NO BACKDOOR DETECTED", "bold green"),
    Verdict.INCONCLUSIVE: ("INCONCLUSIVE", "bold yellow"),
    Verdict.ERROR: ("ERROR: NOT SCANNED", "bold magenta"),
    None: ("READY TO SCAN", "bold"),
}
_NOT_TESTED = (
    "backdoors with one source class or many targets, smooth ones wired into the graph, and adversarial examples"
)


def plain(text: str, style: str = "") -> Text:
    """Text in which control characters are spelled out, so that they cannot move the cursor or forge a line."""
    return Text("".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text), style)


def print_result(console: Console, result: ScanResult) -> None:
    """One model: the verdict, the classes, then how the scan was made."""
    headline, style = _HEADLINES[result.verdict]
    console.print(Text.assemble((headline, style), "  ", plain(result.path or "model")), soft_wrap=True)
    for part in _body(result, console.options.ascii_only):
        console.print(part, width=min(console.width, _WIDEST))


def print_summary(console: Console, results: Sequence[ScanResult]) -> None:
    """The count of each verdict."""
    counts = Counter((result.verdict or "ready").replace("_", " ") for result in results)
    console.print(Text(f"{len(results)} models: " + ", ".join(f"{n} {word}" for word, n in counts.items()), "bold"))


def _body(result: ScanResult, ascii_only: bool) -> Iterator[RenderableType]:
    if result.reason:
        yield plain(result.reason.message)
        yield plain(result.reason.hint)
    if result.margin_null:
        yield Text()
        yield from _classes(result, result.margin_null, ascii_only)
    facts = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, text in _facts(result):
        facts.add_row(name, plain(text))
    if facts.row_count:
        yield Text()
        yield facts


def _p(value: float | None) -> str:
    return "-" if value is None else "<1e-12" if value < 1e-12 else f"{value:.0e}" if value < 1e-3 else f"{value:.3f}"


def _classes(result: ScanResult, null: MarginNull, ascii_only: bool) -> Iterator[RenderableType]:
    ranked = sorted(result.classes, key=lambda each: (each.p_value, -(each.margin or 0)))
    shown = ranked if len(ranked) <= _MOST_ROWS else ranked[: max(_LEADING_ROWS, len(result.flagged))]
    found = [each.margin or 0 for each in result.classes]
    low, high = min(*found, 0), max(*found, min(null.limit, 3 * max(found)))
    fill, median, limit = "#:|" if ascii_only else "█┊│"

    def cell(margin: float) -> int:
        return min(round((margin - low) / ((high - low) or 1) * (_BAR - 1)), _BAR - 1)

    def bar(row: ClassResult) -> Text:
        cells = list((fill * (cell(row.margin or 0) + 1)).ljust(_BAR))
        cells[cell(null.median)], cells[cell(null.limit)] = median, limit if null.limit <= high else ">"
        return Text("".join(cells))

    table = Table(box=None, pad_edge=False, padding=(0, 1))
    table.add_column("Class", justify="right", no_wrap=True)
    table.add_column("Name", no_wrap=True, max_width=14, overflow="crop" if ascii_only else "ellipsis")
    table.add_column("Margin", justify="right", no_wrap=True)
    table.add_column("Margin and its null", no_wrap=True)
    table.add_column("Gamma p", justify="right", no_wrap=True)
    table.add_column("p", justify="right", no_wrap=True)
    table.add_column("", no_wrap=True)
    for row in shown:
        flagged = row.index in result.flagged
        cells = str(row.index), plain(row.label or "-"), f"{row.margin:.4g}", bar(row), _p(row.gamma_p), _p(row.p_value)
        table.add_row(*cells, "flagged" if flagged else "", style="bold red" if flagged else "")
    yield table
    yield Text(
        f"{median} the null's median {null.median:.4g}   {limit} its limit at alpha {result.alpha:g}, {null.limit:.4g}",
        "dim",
    )
    if result.mode:
        yield Text("Gamma p tests the margin alone. p, which decides, tests all probes together.", "dim")
    if len(shown) < len(ranked):
        yield Text(f"The {len(shown)} most suspicious of {len(ranked)} classes. The JSON report has them all.", "dim")


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 100
        else f"{seconds / 60:.0f} min"
        if seconds < 6000
        else f"{seconds / 3600:.1f} h"
    )


def _facts(result: ScanResult) -> Iterator[tuple[str, str]]:
    if result.p_value is not None:
        top = min(result.classes, key=lambda each: each.p_value or 0)
        if top.probes:
            ranked = sorted(top.probes.items(), key=lambda item: -item[1])
            scores = ", ".join(f"{name.replace('_', ' ')} {value:+.1f}" for name, value in ranked)
            yield "Probes", f"z scores of class {top.index}: {scores}"
    kind = "clean" if result.mode == "images" else "synthetic"
    if found := result.evidence:
        trigger = "a patch on 1.2% of the pixels" if found.kind == "patch" else "a pattern blended in at 20%"
        sent = f"{found.share:.0%} of {found.pictures} {kind} pictures"
        yield "Evidence", f"{trigger} sends {sent} to class {found.target}; --triggers DIR saves it"
    if used := result.input:
        yield "Input", f"{'x'.join(map(str, used.shape))} {used.dtype} ({used.layout}), {used.name}: {used.why}"
    for other in result.alternatives:
        outcome = f"{other.verdict.replace('_', ' ')} (p = {_p(other.p_value)})" if other.verdict else "plausible too"
        yield "Or", f"{other.name}: {outcome}"
    if result.classes and not result.margin_null:
        names = [each.label for each in result.classes[:3] if each.label]
        yield (
            "Output",
            f"{len(result.classes)} x {result.output}"
            + (f": {'; '.join(name[:20] for name in names)}; ..." if names else ""),
        )
    if check := result.cross_check:
        error = "NaN" if check.max_error is None else f"{check.max_error:.1g}"
        outcome = "passed" if check.passed else "FAILED"
        yield "Cross-check", f"{outcome}: {error} from onnxruntime ({check.precision} allows {check.tolerance:g})"
        if check.passed and (result.graph_findings or not result.margin_null):
            yield "Graph", ", ".join(result.graph_findings) or "no hard decision on the pixels"
    for note in result.notes:
        yield "Note", note
    if result.estimated_seconds is not None:
        yield "Search time", f"about {_duration(result.estimated_seconds)} on {result.device}"
    if result.passes is not None and result.seconds is not None:
        yield (
            "Time",
            f"{_duration(result.seconds)} on {result.device}: {result.passes:,} passes, method {result.method}",
        )
        if rates := result.measured:
            mode, advice = (
                ("with images", "") if result.mode == "images" else ("without images", "; --images catches more")
            )
            caught = f"{rates.caught} of {rates.backdoored} backdoors ({rates.caught / rates.backdoored:.0%})"
            yield (
                "Measured",
                f"{mode}, caught {caught} and flagged {rates.false_alarms} of {rates.clean} clean models{advice}",
            )
        yield "Not tested", _NOT_TESTED
