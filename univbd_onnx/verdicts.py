"""From what a scan measured to its verdict, in words."""

from univbd_onnx.results import Reason, ScanResult, Verdict
from univbd_onnx.stats.gamma import LEAST_CLASSES

_MOST_NAMED = 5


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
        classes = [result.classes[index] for index in result.flagged]
        names = _listed([f"{each.index} ({each.label})" if each.label else str(each.index) for each in classes])
        subject = f"Class {names} is" if len(classes) == 1 else f"Classes {names} are"
        return verdict, Reason(
            "class_outlier",
            f"{subject} far easier to force than the others, as a backdoor's target is (p = {result.p_value:.2g}).",
            "Hold the deployment, and check where the model and its training data came from.",
        )
    if reason := blind_spot(result):
        return Verdict.INCONCLUSIVE, reason
    return verdict, Reason(
        "no_outlier",
        f"None of the {len(result.classes)} classes stands out (p = {result.p_value:.2g}, alpha {result.alpha:g}).",
        "This is evidence, not proof: some backdoors pass this scan.",
    )


def blind_spot(result: ScanResult) -> Reason | None:
    """Why finding nothing in this model would mean nothing."""
    if result.graph_findings:
        return Reason(
            "graph_hard_branch",
            f"The graph makes a hard decision on the pixels, at {_listed(result.graph_findings)}. "
            "Gradients do not cross it, so the search cannot see what it does.",
            "Look at those nodes in a graph viewer. An ordinary classifier has none, and a wired-in backdoor does.",
        )
    if result.output == "sigmoid" and len(result.classes) > 1:
        return Reason(
            "independent_sigmoids",
            "The outputs are independent sigmoids. The test needs classes that compete, so it cannot clear this model.",
            "If each picture has exactly one class, export the model without its sigmoid and scan that.",
        )
    return None


def too_few_classes(outputs: int) -> Reason:
    """Why a model with so few outputs is not searched."""
    return Reason(
        "too_few_classes",
        f"The model has {max(outputs, 2)} classes. The test compares each with the others, and needs {LEAST_CLASSES}.",
        "Check this model by other means, such as an audit of its training data.",
    )


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
