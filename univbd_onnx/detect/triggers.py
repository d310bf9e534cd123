"""A trigger for a flagged class, and its control: what the same search achieves for the model's other classes."""

from collections.abc import Iterable
from dataclasses import replace
from math import comb

from torch import Tensor

from univbd_onnx.audit.overlays import Trigger
from univbd_onnx.core.results import ClassPair, Control, Evidence
from univbd_onnx.detect.baseline import Baseline, Task
from univbd_onnx.detect.changes import BUDGET, fit
from univbd_onnx.detect.pairs.sources import SIGNALS as PAIR_SIGNALS
from univbd_onnx.detect.pairs.sources import Sources
from univbd_onnx.detect.signals.signal import Found, Signal
from univbd_onnx.search.ascent import Meter

_MOST_PICTURES = 40
_CONTROLS = 2  # other classes whose changes are tried
_LEAST_LEAD, _LEVEL = 0.5, 0.01


def for_class(baseline: Baseline, signal: Signal, found: dict[int, Found], target: int, others: list[int]) -> Evidence:
    """The change that this signal found for the target. `others` may serve as controls, and the easiest come first."""
    shape = baseline.classifier.shape
    evidence = _judged(baseline, signal, found[target], baseline.task(target))
    controls = ((baseline.task(other), signal.trigger(found[other], shape)) for other in others[:_CONTROLS])
    return _controlled(baseline, evidence, controls)


def for_pair(baseline: Baseline, sources: Sources, pair: ClassPair, flagged: list[ClassPair], meter: Meter) -> Evidence:
    """The better of a patch and a pattern. Its controls send the same source to the classes that are nearest to it."""
    task = sources.pair(pair.source, pair.target)
    judged = {signal: _judged(baseline, signal, x[0], task) for signal, x in fit(baseline, PAIR_SIGNALS, [task], meter)}
    best = max(judged, key=lambda signal: judged[signal].share)
    taken = {pair.source, *(each.target for each in flagged if each.source == pair.source)}
    nearest = baseline.logits[task.held_out].mean(0).argsort(descending=True).tolist()
    others = [index for index in nearest if baseline.active[index] and index not in taken][:_CONTROLS]
    tasks = [sources.pair(pair.source, other) for other in others]
    fitted: Iterable[Tensor] = next(fit(baseline, [best], tasks, meter))[1] if tasks else []
    controls = ((each, best.trigger(x, baseline.classifier.shape)) for each, x in zip(tasks, fitted, strict=True))
    return _controlled(baseline, replace(judged[best], source=pair.source), controls)


def clearly_beats(share: float, pictures: int, rival_share: float, rival_pictures: int) -> bool:
    """Whether one share of so many pictures leads another widely, and by more than chance (Fisher's exact test)."""
    sent = round(share * pictures)
    total = sent + round(rival_share * rival_pictures)
    ways = sum(comb(pictures, own) * comb(rival_pictures, total - own) for own in range(sent, total + 1))
    p_value = ways / comb(pictures + rival_pictures, total)  # scipy.stats would take a third of a second to import
    return bool(round(share - rival_share, 6) >= _LEAST_LEAD and p_value <= _LEVEL)


def _judged(baseline: Baseline, signal: Signal, found: Found, task: Task) -> Evidence:
    classifier = baseline.classifier
    evidence = signal.trigger(found, classifier.shape).evidence(
        task.target, _unseen(baseline, task), classifier.reference
    )
    return replace(evidence, signal=signal.name, change=signal.describe(found))


def _controlled(baseline: Baseline, evidence: Evidence, controls: Iterable[tuple[Task, Trigger]]) -> Evidence:
    """The evidence with the control that does best."""
    tried = []
    for task, trigger in controls:
        answers = baseline.classifier.reference(trigger(_unseen(baseline, task))).argmax(1)
        share, count = float((answers == task.target).double().mean()), len(answers)
        tried.append(Control(task.target, share, count, clearly_beats(evidence.share, evidence.pictures, share, count)))
    return replace(evidence, control=max(tried, key=lambda each: (each.share, not each.beaten), default=None))


def _unseen(baseline: Baseline, task: Task) -> Tensor:
    """Pictures that no change for this task was fitted on."""
    indices = [*task.held_out.unique().tolist(), *task.fitted_on[BUDGET.passes :].tolist()]
    return baseline.pictures[indices[:_MOST_PICTURES]]
