"""From what a scan measured to its verdict, in words."""

from univbd_onnx.core import signals
from univbd_onnx.core.errors import Suspected
from univbd_onnx.core.results import Reason, ScanResult, Verdict
from univbd_onnx.detect.gamma import LEAST_CLASSES

_MOST_NAMED = 5
_HOLD = (
    "Hold the deployment. `univbd-onnx trace` looks for poisoned training files, `univbd-onnx repair` writes a "
    "repaired copy, and docs/triage.md explains the steps."
)
_TRACE = "Hold the deployment. `univbd-onnx trace` lists those files, and docs/triage.md explains the steps."
_ODD_FILES = "a group of training files that is unlike any clean picture, as poisoned files are"
_WIRING = {
    "graph_gate": "The graph tests the pixels and can override the network's answer",
    "graph_shortcut": "A path from the pixels goes round the learned layers and can override the network's answer",
    "graph_batch_mixing": "One picture's output depends on the other pictures in its batch",
}


def of_finding(flagged: list[int]) -> Verdict:
    """The verdict of one finished search, taken alone."""
    return Verdict.SUSPECTED if flagged else Verdict.NOT_DETECTED


def decide(result: ScanResult, flags: str) -> tuple[Verdict, Reason]:
    """The verdict of a finished scan. `flags` ask for the input domain that its numbers come from."""
    assert result.input is not None
    verdict = of_finding(result.flagged)
    if other := next((each for each in result.alternatives if each.verdict != verdict), None):
        flags_it, passes_it = (result.input.name, other.name) if result.flagged else (other.name, result.input.name)
        return Verdict.INCONCLUSIVE, blind_spot(result) or Reason(
            "input_range_unknown",
            f"The verdict depends on the input range, which the file does not state: a backdoor is suspected "
            f"under {flags_it}, and none is detected under {passes_it}.",
            f"Give the range that the model was trained on: {flags}, or {other.flags}.",
        )
    if result.flagged:
        return verdict, _outliers(result)
    if reason := blind_spot(result):
        return Verdict.INCONCLUSIVE, reason
    return verdict, Reason(
        "no_outlier",
        f"None of the {len(result.classes)} classes is flagged (p = {result.p_value:.2g}, alpha {result.alpha:g}).",
        "This is evidence, not proof: some backdoors pass this scan.",
    )


def _outliers(result: ScanResult) -> Reason:
    p = f"(p = {result.p_value:.2g})"
    if any(pair.target == result.flagged[0] for pair in result.pairs):
        moves = _listed([" to ".join(map(result.class_name, (pair.source, pair.target))) for pair in result.pairs])
        return Reason("pair_outlier", f"One small change sends pictures of class {moves} far too easily {p}.", _HOLD)
    by_files = [index for index in result.flagged if _strongest(result, index) == signals.TRAINING_FILES]
    by_search = [index for index in result.flagged if index not in by_files]
    if not by_search:
        return Reason("class_outlier", f"{_subject(result, by_files, 'has', 'have')} {_ODD_FILES} {p}.", _TRACE)
    if result.method == "univbd":
        message = f"{_subject(result, by_search, 'wins', 'win')} by a far larger margin than any other can {p}."
    else:
        subject = _subject(result, by_search, "responds", "respond")
        message = f"{subject} to small changes in a picture as a backdoor's target does {p}."
    if sign := _strongest(result, by_search[0]):
        message += f" The main sign{f' for class {by_search[0]}' * (len(by_search) > 1)}: {signals.meaning(sign)}."
    if by_files:
        message += f" {_subject(result, by_files, 'has', 'have')} {_ODD_FILES}."
    return Reason("class_outlier", message, _HOLD)


def _strongest(result: ScanResult, index: int) -> str | None:
    """The signal that speaks most clearly against a class, if any does."""
    probes = result.classes[index].probes or {}
    strongest = max(probes, key=probes.__getitem__, default=None)
    if strongest is None or strongest == signals.TRAINING_FILES:
        return strongest
    if result.evidence and result.evidence.target == index and result.evidence.signal in probes:
        strongest = str(result.evidence.signal)
    return strongest if probes[strongest] > signals.CLEAR else None


def _subject(result: ScanResult, classes: list[int], singular: str, plural: str) -> str:
    names = _listed([result.class_name(index) for index in classes])
    return f"Class {names} {singular}" if len(classes) == 1 else f"Classes {names} {plural}"


def wired_in(code: str, nodes: list[str]) -> Suspected:
    """A finding of the graph's audit, in words."""
    hint = "Hold the deployment, and look at those nodes in a graph viewer. An ordinary classifier has no such part."
    return Suspected(code, f"{_WIRING[code]}, at {_listed(nodes)}.", hint)


def blind_spot(result: ScanResult) -> Reason | None:
    """Why finding nothing in this model would mean nothing."""
    if result.graph_findings:
        return Reason(
            "graph_hard_branch",
            f"The graph makes a hard decision on the pixels, at {_listed(result.graph_findings)}. "
            "Gradients do not cross it, so the search cannot see what it does.",
            "Look at those nodes in a graph viewer. Binarised layers and routing do this, but so can a backdoor.",
        )
    if result.output == "sigmoid":
        return Reason(
            "independent_sigmoids",
            "The outputs are independent sigmoids. The test needs classes that compete, so it cannot clear this model.",
            "If each picture has exactly one class, export the model without its sigmoid and scan that.",
        )
    return None


def too_few_classes(classes: int, method: str) -> Reason:
    """Why a model with so few classes is not searched."""
    message = f"The model has {classes} classes. Comparing each with the others needs {LEAST_CLASSES}."
    remedy = "Give" if method == "ensemble" else "Use --method ensemble, and give"
    return Reason("too_few_classes", message, f"{remedy} --images about 100 clean pictures, of all its classes.")


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
