"""One result for a model with several classifier outputs, each of which is scanned alone."""

from collections.abc import Callable
from dataclasses import replace

from univbd_onnx.core.results import EXIT_STATUS, OtherOutput, ScanResult

Progress = Callable[[int, int], None]


def corrected(result: ScanResult, searches: int) -> ScanResult:
    """The result with p-values that allow for so many searched outputs, by Bonferroni's rule."""

    def allow(p_value: float | None) -> float | None:
        return None if p_value is None else min(p_value * searches, 1.0)

    return replace(
        result,
        p_value=allow(result.p_value),
        classes=[replace(each, p_value=allow(each.p_value), gamma_p=allow(each.gamma_p)) for each in result.classes],
        pairs=[replace(each, p_value=allow(each.p_value) or 0.0) for each in result.pairs],
        alternatives=[replace(each, p_value=allow(each.p_value)) for each in result.alternatives],
    )


def combined(results: list[ScanResult]) -> ScanResult:
    """The worst output's result, with the verdicts of the others. Outputs that hold no class scores have none."""
    scored = [each for each in results if not (each.reason and each.reason.code == "not_a_classifier")]
    worst = min(scored or results, key=_rank)
    others = {other.name: other for each in results for other in each.other_outputs}
    for each in results:
        name, verdict = str(each.output_name), each.verdict if each in scored else None
        others[name] = OtherOutput(name, each in scored, verdict, each.reason, each.p_value, each.flagged)
    passes = [each.passes for each in scored if each.passes is not None]
    estimates = [each.estimated_seconds for each in scored if each.estimated_seconds is not None]
    return replace(
        worst,
        other_outputs=[other for other in others.values() if other.name != worst.output_name],
        passes=sum(passes) if passes else None,
        estimated_seconds=round(sum(estimates), 1) if estimates else None,
    )


def _rank(result: ScanResult) -> tuple[float, float]:
    status = EXIT_STATUS.get(result.verdict) if result.verdict else None
    return status or float("inf"), result.p_value or 0.0


class JointProgress:
    """Shows several searches to an observer as one. Those still to come are taken to be as long as the current one."""

    def __init__(self, observer: Progress | None) -> None:
        self._observer, self._done = observer, 0

    def next(self, left: int) -> Progress:
        """The observer for a search that starts now, and is the first of so many that are left."""
        before = self._done

        def report(done: int, planned: int) -> None:
            self._done = before + done
            if self._observer:
                self._observer(self._done, before + left * planned)

        return report
