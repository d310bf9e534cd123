"""A result in a few words, and the totals of many."""

from collections import Counter
from collections.abc import Iterator, Sequence

from univbd_onnx.core.results import ScanResult, Verdict
from univbd_onnx.report.text import counted

_HEADLINES = {  # worst first
    Verdict.SUSPECTED: "BACKDOOR SUSPECTED",
    Verdict.ERROR: "ERROR: NOT SCANNED",
    Verdict.INCONCLUSIVE: "INCONCLUSIVE",
    Verdict.NOT_DETECTED: "NO BACKDOOR DETECTED",
    None: "READY TO SCAN",
}


def headline(result: ScanResult) -> str:
    if result.traced:
        return "SUSPECT TRAINING FILES FOUND" if result.verdict else "NO SUSPECT TRAINING FILE FOUND"
    if result.repair and not result.repair.saved:
        return "REPAIR NOT SAVED"
    marks = " (WAIVED)" * result.waived + " (NEAR MISS)" * result.near_miss
    return "REPAIRED COPY: " * (result.repair is not None) + _HEADLINES[result.verdict] + marks


def verdict_text(result: ScanResult) -> str:
    if result.traced and not result.verdict:
        return "traced only"
    if result.near_miss:
        return "near miss"
    return (result.verdict or "ready").replace("_", " ") + " (waived)" * result.waived


def gate_verdict(result: ScanResult) -> Verdict | None:
    """The verdict for formats that gates read. Finding no suspect training file does not clear a model."""
    return result.verdict or (Verdict.INCONCLUSIVE if result.traced else None)


def finding(result: ScanResult) -> str:
    """The classes at issue, or else the reason's code. A plain pass has none."""
    code = result.reason.code if result.reason else ""
    if result.traced:
        return counted(len(result.suspect_files), "suspect file")
    if result.near_miss and (index := leading_class(result)) is not None:
        return f"class {result.class_name(index)}"
    if code == "class_outlier" and result.flagged:
        others = len(result.flagged) - 1
        return f"class {result.class_name(result.flagged[0])}" + f" +{others}" * (others > 0)
    return "repaired copy" * (result.repair is not None) if code == "no_outlier" else code


def leading_class(result: ScanResult) -> int | None:
    """The class with the smallest p-value."""
    p_values = {each.index: each.p_value for each in result.classes if each.p_value is not None}
    return min(p_values, key=p_values.__getitem__, default=None)


def needs_attention(result: ScanResult) -> bool:
    return result.near_miss or (result.verdict not in (None, Verdict.NOT_DETECTED) and not result.waived)


def worst_first(results: Sequence[ScanResult]) -> list[ScanResult]:
    def rank(result: ScanResult) -> tuple[int, bool, float]:
        return list(_HEADLINES).index(result.verdict), result.waived, result.p_value or 0

    return sorted(results, key=rank)


def totals(results: Sequence[ScanResult]) -> Iterator[str]:
    """The count of each verdict, and how many alarms chance alone would raise."""
    counts, cached = Counter(map(verdict_text, worst_first(results))), sum(result.cached for result in results)
    listed = ", ".join(f"{count} {word}{'es' * (word == 'near miss' and count > 1)}" for word, count in counts.items())
    kept = f"; {cached} from the cache" if cached else ""
    yield f"{counted(len(results), 'model')}: {listed or 'none was found'}{kept}"
    if "near miss" in counts:
        yield "A near miss passes, but is worth a review."
    if len(results) > 1 and (alphas := [result.alpha for result in results if result.p_value is not None]):
        levels = " and ".join(f"{alpha:g}" for alpha in sorted(set(alphas)))
        expected = f"{round(sum(alphas), 2):g} false alarms"
        yield f"At alpha {levels}, expect about {expected} among the {len(alphas)} searched, if all are clean."
