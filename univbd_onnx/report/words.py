"""What every format says about a result, as plain strings."""

from collections import Counter
from collections.abc import Iterator, Sequence

from univbd_onnx.core.results import ClassResult, Measured, OtherOutput, ScanResult, Verdict

HEADLINES = {
    Verdict.SUSPECTED: "BACKDOOR SUSPECTED",
    Verdict.ERROR: "ERROR: NOT SCANNED",
    Verdict.INCONCLUSIVE: "INCONCLUSIVE",
    Verdict.NOT_DETECTED: "NO BACKDOOR DETECTED",
    None: "READY TO SCAN",
}
_MOST_ROWS, _LEADING_ROWS = 20, 10
_TRIGGERS = {
    "patch": "a small patch",
    "blend": "a pattern blended in at 20%",
    "gate": "an input that fires the gate, confirmed in onnxruntime,",
}


def printable(text: str) -> str:
    """With control characters spelled out, so that they cannot move the cursor, forge a line or break a format."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def p_text(value: float | None) -> str:
    return "-" if value is None else "<1e-12" if value < 1e-12 else f"{value:.0e}" if value < 1e-3 else f"{value:.3f}"


def verdict_text(result: ScanResult) -> str:
    return (result.verdict or "ready").replace("_", " ") + (" (waived)" if result.waived else "")


def worst_first(results: Sequence[ScanResult]) -> list[ScanResult]:
    return sorted(results, key=lambda result: (list(HEADLINES).index(result.verdict), result.waived))


def leading_classes(result: ScanResult) -> list[ClassResult]:
    """The most suspicious first: all classes, unless there are many."""
    ranked = sorted(result.classes, key=lambda each: (each.p_value or 0, each.screened_out, -(each.margin or 0)))
    shown = ranked if len(ranked) <= _MOST_ROWS else ranked[: max(_LEADING_ROWS, len(result.flagged))]
    return [] if result.p_value is None else shown


def margin_axis(result: ScanResult) -> tuple[float, float]:
    """A range that holds zero, the margins and, unless it is far off, the null's limit."""
    found = [0, *(each.margin or 0 for each in result.classes if not each.screened_out)]
    return min(found), max(*found, min(result.margin_null.limit, 3 * max(found)) if result.margin_null else 0)


def totals(results: Sequence[ScanResult]) -> Iterator[str]:
    """The count of each verdict, and how many alarms chance alone would raise."""
    counts, cached = Counter(map(verdict_text, worst_first(results))), sum(result.cached for result in results)
    listed = ", ".join(f"{count} {word}" for word, count in counts.items()) or "none was found"
    yield f"{len(results)} model{'s' * (len(results) != 1)}: {listed}" + (
        f"; {cached} from the cache" if cached else ""
    )
    if alphas := [result.alpha for result in results if result.p_value is not None]:
        levels = " and ".join(f"{alpha:g}" for alpha in sorted(set(alphas)))
        expected = f"{round(sum(alphas), 2):g} false alarms"
        yield f"At alpha {levels}, expect about {expected} among the {len(alphas)} searched, if all are clean."


def details(result: ScanResult) -> str:
    """The reason and the facts, a line for each."""
    reason = [result.reason.message, result.reason.hint] if result.reason else []
    return "\n".join(map(printable, [*reason, *(f"{name}: {text}" for name, text in facts(result))]))


def _duration(seconds: float) -> str:
    return (
        f"{seconds:.1f} s"
        if seconds < 100
        else f"{seconds / 60:.0f} min"
        if seconds < 6000
        else f"{seconds / 3600:.1f} h"
    )


def _outcome(output: OtherOutput) -> str:
    if not output.scanned:
        return "not scanned" + ", because it holds no class scores" * (output.reason is not None)
    if output.verdict is Verdict.NOT_DETECTED:
        return f"not detected (p = {p_text(output.p_value)})"
    return f"{output.verdict}. {output.reason.message}" if output.reason else "ready"


def _rates(rates: Measured, mode: str | None) -> str:
    how, advice = ("with images", "") if mode == "images" else ("without images", "; --images catches more")
    models = f", on models with {rates.kind}" if rates.kind else ""
    caught = f"{rates.caught} of {rates.backdoored} backdoors ({rates.caught / rates.backdoored:.0%})"
    alarms = f"{rates.false_alarms} of {rates.clean} clean models"
    return f"{how} at alpha {rates.alpha:g}{models}: caught {caught} and flagged {alarms}{advice}"


def facts(result: ScanResult) -> Iterator[tuple[str, str]]:
    """How a result came about, under short headings."""
    if waiver := result.waiver:
        yield "Waiver", f"{'EXPIRED on' if waiver.expired else 'until'} {waiver.expires}: {waiver.reason}"
    if result.p_value is not None and result.classes:
        top = min(result.classes, key=lambda each: each.p_value or 0)
        if top.probes:
            ranked = sorted(top.probes.items(), key=lambda item: -item[1])
            scores = ", ".join(f"{name.replace('_', ' ')} {value:+.1f}" for name, value in ranked)
            yield "Probes", f"z scores of class {top.index}: {scores}"
    if result.pairs_tested:
        moves = ", ".join(f"{pair.source} to {pair.target} (p = {p_text(pair.p_value)})" for pair in result.pairs)
        yield "Class pairs", f"{result.pairs_tested:,} tested: {moves or 'none stands out'}"
    kind = "clean" if result.mode == "images" else "stand-in"
    if found := result.evidence:
        trigger = _TRIGGERS.get(found.kind, found.kind)
        sent = f"{found.share:.0%} of {found.pictures} {kind} pictures"
        yield "Evidence", f"{trigger} sends {sent} to class {found.target}; --triggers DIR saves it"
    if used := result.input:
        yield "Input", f"{'x'.join(map(str, used.shape))} {used.dtype} ({used.layout}), {used.name}: {used.why}"
    for other in result.alternatives:
        outcome = (
            f"{other.verdict.replace('_', ' ')} (p = {p_text(other.p_value)})" if other.verdict else "plausible too"
        )
        yield "Or", f"{other.name}: {outcome}"
    if result.classes and (result.p_value is None or result.output_name):
        names = [each.label for each in result.classes[:3] if each.label and result.p_value is None]
        yield (
            "Output",
            (f"{result.output_name}, " if result.output_name else "")
            + f"{len(result.classes)} x {result.output}"
            + (f": {'; '.join(name[:20] for name in names)}; ..." if names else ""),
        )
    for output in result.other_outputs:
        yield "Other output", f"{output.name}: {_outcome(output)}"
    if check := result.cross_check:
        error = "NaN" if check.max_error is None else f"{check.max_error:.1g}"
        outcome = "passed" if check.passed else "FAILED"
        yield "Cross-check", f"{outcome}: {error} from onnxruntime ({check.precision} allows {check.tolerance:g})"
    if result.graph_findings or result.graph_audited:
        yield "Graph", ", ".join(result.graph_findings) or "no gate or shortcut, and no mixing of pictures"
    if result.digest:
        yield "Digest", result.digest
    for note in result.notes:
        yield "Note", note
    if result.estimated_seconds is not None:
        yield "Search time", f"about {_duration(result.estimated_seconds)} on {result.device}"
    if result.passes is not None and result.seconds is not None:
        yield (
            "Time",
            f"{_duration(result.seconds)} on {result.device}: {result.passes:,} passes, method {result.method}"
            + ", thorough" * (result.effort == "thorough")
            + ", from the cache" * result.cached,
        )
        if result.measured:
            yield "Measured", _rates(result.measured, result.mode)
        pairs = "one-source backdoors, " * (result.effort != "thorough" or not result.pairs_tested)
        pairs = (pairs + "all-to-all backdoors, " * (not result.pairs_tested)) * (len(result.classes) > 2)
        yield "Not tested", f"{pairs}backdoors trained to evade this scan, and adversarial examples"
