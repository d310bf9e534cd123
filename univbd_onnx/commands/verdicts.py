"""From what a scan measured to its verdict, in words."""

from univbd_onnx.core.errors import Suspected
from univbd_onnx.core.results import Reason, ScanResult, Verdict
from univbd_onnx.detect.gamma import LEAST_CLASSES
from univbd_onnx.detect.signals import SIGNALS

_MOST_NAMED = 5
_CLEAR_SIGNAL = 2  # a z score
_HOLD = "Hold the deployment, and check where the model and its training data came from."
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
        f"None of the {len(result.classes)} classes stands out (p = {result.p_value:.2g}, alpha {result.alpha:g}).",
        "This is evidence, not proof: some backdoors pass this scan.",
    )


def _outliers(result: ScanResult) -> Reason:
    def named(index: int) -> str:
        return f"{index} ({label})" if (label := result.classes[index].label) else str(index)

    p = f"(p = {result.p_value:.2g})"
    if any(pair.target == result.flagged[0] for pair in result.pairs):
        moves = _listed([f"{named(pair.source)} to {named(pair.target)}" for pair in result.pairs])
        return Reason("pair_outlier", f"One small change sends pictures of class {moves} far too easily {p}.", _HOLD)
    names = _listed([named(index) for index in result.flagged])
    subject = f"Class {names} is" if len(result.flagged) == 1 else f"Classes {names} are"
    others = "the others" if len(result.classes) >= LEAST_CLASSES else "the classes of clean models"
    message = f"{subject} far easier to force than {others}, as a backdoor's target is {p}."
    probes = result.classes[result.flagged[0]].probes or {}
    if clear := [name for name, z_score in probes.items() if z_score > _CLEAR_SIGNAL]:
        strongest = SIGNALS[max(clear, key=probes.__getitem__)]
        message += f" The clearest sign for class {result.flagged[0]}: {strongest.meaning}."
    return Reason("class_outlier", message, _HOLD)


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
