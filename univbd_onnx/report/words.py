"""What every format says about a result, as plain sentences under short headings."""

from collections.abc import Iterator
from datetime import UTC

from univbd_onnx.core import signals
from univbd_onnx.core.results import Measured, OtherOutput, Repair, ScanResult, Verdict
from univbd_onnx.report.summary import leading_class
from univbd_onnx.report.text import counted, duration, p_text, printable

Facts = Iterator[tuple[str, str]]

_MOST_SIGNS, _MOST_FILES, _MOST_PAIRS = 3, 10, 10
_KINDS = {  # for a trigger that does not say what it is
    "patch": "a small patch",
    "blend": "a faint pattern",
    "gate": "an input that fires the gate, confirmed in onnxruntime,",
}


def details(result: ScanResult) -> str:
    """The reason and the facts, a line for each."""
    reason = [result.reason.message, result.reason.hint] if result.reason else []
    return "\n".join(map(printable, [*reason, *(f"{name}: {text}" for name, text in facts(result))]))


def facts(result: ScanResult) -> Facts:
    """All that there is to say."""
    for part in (outcome, suspect_files, signs, trigger, circumstances):
        yield from part(result)


def outcome(result: ScanResult) -> Facts:
    """What a reader must know to take the verdict in the right way."""
    if waiver := result.waiver:
        yield "Waiver", f"{'EXPIRED on' if waiver.expired else 'until'} {waiver.expires}: {waiver.reason}"
    if result.near_miss:
        closest = "a class" if (index := leading_class(result)) is None else f"class {result.class_name(index)}"
        advice = "look at its training files" if result.mode == "images" else "scan again with --images"
        advice = "scan again with the default method" if result.method == "univbd" else advice
        yield "Review", f"{closest} was nearly flagged. The model passes, but {advice}."
    if result.repair:
        yield from _repair(result, result.repair)


def suspect_files(result: ScanResult) -> Facts:
    """The first of them."""
    for file in result.suspect_files[:_MOST_FILES]:
        yield "Suspect file", f"{file.path} (score {file.score:.1f})"
    if (more := len(result.suspect_files) - _MOST_FILES) > 0:
        yield "Suspect file", f"and {more:,} more; -o FILE.json lists all, and -o FILE.html shows the first"


def signs(result: ScanResult) -> Facts:
    """What speaks against the most suspicious class, if it is flagged or nearly so."""
    index = result.flagged[0] if result.flagged else leading_class(result) if result.near_miss else None
    probes = next((each.probes for each in result.classes if each.index == index), None) or {}
    first = signals.TRAINING_FILES, result.evidence and result.evidence.signal
    clear = sorted((name for name in probes if probes[name] > signals.CLEAR), key=lambda name: -probes[name])
    clear = [name for number, name in enumerate(clear) if number < _MOST_SIGNS or name in first]
    if clear:
        yield "Signs", f"for class {index}, in standard deviations above clean models' classes:"
    for name in clear:
        yield "Signs", f"{probes[name]:4.1f}  {signals.meaning(name)}"
    if result.pairs:
        moves = [f"{pair.source} to {pair.target} (p = {p_text(pair.p_value)})" for pair in result.pairs[:_MOST_PAIRS]]
        yield "Class pairs", ", ".join(moves) + ", ..." * (len(result.pairs) > _MOST_PAIRS)


def trigger(result: ScanResult) -> Facts:
    """The change that was found. It is called evidence only if it beats its control."""
    if not (found := result.evidence):
        return
    change, control = found.change or _KINDS.get(found.kind, found.kind), found.control
    pictures = counted(found.pictures, f"{picture_kind(result)} picture")
    source = "other classes" if found.source is None else f"class {result.class_name(found.source)}"
    sent = f"{change} sends {found.share:.0%} of {pictures} of {source} to class {result.class_name(found.target)}"
    yield "Evidence" if found.kind == "gate" or (control and control.beaten) else "Tried", sent
    if control:
        rival = (
            f"for comparison, the same search sends {control.share:.0%} to class {result.class_name(control.target)}"
        )
        if control.beaten:
            worth = "The change clearly beats that. This supports the alarm, but clean classes can stand out too"
        else:
            worth = "The change does not clearly beat that, so it does not confirm a backdoor"
        yield "Control", f"{rival}. {worth}"
    elif found.kind != "gate":
        yield "Control", "none was run. Clean classes can often be forced too, so this does not confirm a backdoor"


def circumstances(result: ScanResult) -> Facts:
    """How a result came about."""
    for part in (_inputs, _outputs, _checks, _run):
        yield from part(result)


def picture_kind(result: ScanResult) -> str:
    """What the pictures are that a trigger was tried on."""
    return "clean" if result.mode == "images" else "stand-in"


def _repair(result: ScanResult, repair: Repair) -> Facts:
    targets = ", ".join(map(result.class_name, repair.targets))
    before = "" if repair.original_p_value is None else f" (p = {p_text(repair.original_p_value)} before)"
    ending = "the copy was saved and scanned again" if repair.saved else "no copy was saved"
    yield "Repair", f"of class {targets} in {repair.original or 'the model'}{before}; {ending}"
    what = "right" if repair.labelled else "in agreement with the original"
    shares = f"{repair.accuracy_before:.1%} {what} before and {repair.accuracy_after:.1%} after"
    unseen = f"{counted(repair.pictures, 'picture')} that the repair was not fitted on"
    yield "Accuracy", f"{shares}, on {unseen}; the limit is a loss of {100 * repair.max_loss:g} points"
    if repair.saved and result.verdict == Verdict.NOT_DETECTED:
        yield "Caution", "this pass is weak evidence, because the repair was fitted against the scan's own probes"


def _inputs(result: ScanResult) -> Facts:
    if export := result.export:
        agreement = f"its logits are within {export.max_error:.1g} of the source's"
        yield (
            "Export",
            f"an ONNX export of this {export.format} model was scanned; {export.exporter} made it, and {agreement}",
        )
    if pictures := result.pictures:
        names = ", whose subfolders name the classes" * pictures.gave_names
        yield "Pictures", f"{pictures.count or 'none'} from {pictures.folder}{names}"
    elif result.mode == "model" and result.p_value is not None:
        yield "Pictures", "none of yours, so built-in stand-ins were used"
    if files := result.training_files:
        among = f" of {files.listed:,}" * (files.listed > files.files + files.skipped)
        text = f"{counted(files.files, 'file')}{among} from {files.folder}"
        text += f"; {files.skipped:,} unreadable" * (files.skipped > 0)
        if files.traced:
            text += f"; those of class {', '.join(map(result.class_name, files.traced))} were ranked"
        yield (
            "Training set",
            text + ("" if files.cut_off is None else f"; a score above {files.cut_off:.1f} is suspect"),
        )
    if used := result.input:
        yield "Input", f"{'x'.join(map(str, used.shape))} {used.dtype} ({used.layout}), {used.name}: {used.why}"
    for other in result.alternatives:
        found = f"{other.verdict.replace('_', ' ')} (p = {p_text(other.p_value)})" if other.verdict else "plausible too"
        yield "Other range", f"{other.name}: {found}"


def _outputs(result: ScanResult) -> Facts:
    if result.classes and result.output and (result.p_value is None or result.output_name):
        names = [each.label[:20] for each in result.classes[:3] if each.label and result.p_value is None]
        text = (
            f"{result.output_name}: " * bool(result.output_name) + f"{len(result.classes)} classes, as {result.output}"
        )
        yield "Output", text + f" ({'; '.join(names)}; ...)" * bool(names)
    for output in result.other_outputs:
        yield "Other output", f"{output.name}: {_answer(output)}"


def _answer(output: OtherOutput) -> str:
    if not output.scanned:
        return "not scanned" + ", because it holds no class scores" * (output.reason is not None)
    if output.verdict is Verdict.NOT_DETECTED:
        return f"not detected (p = {p_text(output.p_value)})"
    return f"{output.verdict}. {output.reason.message}" if output.reason else "ready"


def _checks(result: ScanResult) -> Facts:
    if check := result.cross_check:
        error = "NaN" if check.max_error is None else f"{check.max_error:.1g}"
        answer = "passed" if check.passed else "FAILED"
        yield "Cross-check", f"{answer}: {error} from onnxruntime ({check.precision} allows {check.tolerance:g})"
    if result.graph_findings or result.graph_audited:
        yield "Graph", ", ".join(result.graph_findings) or "no backdoor was found in its wiring"
    if result.pairs_tested:
        yield "Pairs tested", f"{result.pairs_tested:,} pairs of classes; {len(result.pairs) or 'none'} flagged"
    if result.digest:
        yield "Digest", result.digest
    for note in result.notes:
        yield "Note", note


def _run(result: ScanResult) -> Facts:
    if result.estimated_seconds is not None:
        yield "Search time", f"about {duration(result.estimated_seconds)} on {result.device}"
    parts = [f"{result.scanned_at.astimezone(UTC):%Y-%m-%d %H:%M} UTC"] if result.scanned_at else []
    searched = result.passes is not None and result.seconds is not None
    if searched:
        parts += [f"{duration(result.seconds or 0)} on {result.device}", f"{result.passes:,} passes"]
        parts += ["the published method"] * (result.method == "univbd") + ["thorough"] * (result.effort == "thorough")
    if parts := parts + ["from the cache"] * result.cached:
        yield "Run", ", ".join(parts)
    if searched and not result.traced:
        if result.measured:
            yield "Measured", _rates(result.measured, result)
        yield "Not tested", _untested(result)


def _rates(rates: Measured, result: ScanResult) -> str:
    how, advice = ("with images", "") if result.mode == "images" else ("without images", "; --images catches more")
    how += " and training files" * (result.training_files is not None)
    models = f" on models with {rates.kind}" if rates.kind else ""
    caught = f"{rates.caught} of {rates.backdoored} backdoors ({rates.caught / rates.backdoored:.0%})"
    alarms = f"{rates.false_alarms} of {rates.clean} clean models"
    return f"in trials{models}, a scan {how} at alpha {rates.alpha:g} caught {caught} and flagged {alarms}{advice}"


def _untested(result: ScanResult) -> str:
    pairs = "backdoors that act on one class's pictures only, " * (
        result.effort != "thorough" or not result.pairs_tested
    )
    pairs += "backdoors that send each class to another, " * (not result.pairs_tested)
    return f"{pairs * (len(result.classes) > 2)}backdoors trained to evade this scan, and adversarial examples"
