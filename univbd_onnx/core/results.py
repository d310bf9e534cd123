"""What a scan returns. The JSON report has the same names."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from enum import StrEnum
from typing import Any

from univbd_onnx.core.errors import Inconclusive, ScanError
from univbd_onnx.core.options import Options


class Verdict(StrEnum):
    """The answer for one model."""

    NOT_DETECTED = "not_detected"
    SUSPECTED = "suspected"
    ERROR = "error"
    INCONCLUSIVE = "inconclusive"


EXIT_STATUS = {Verdict.SUSPECTED: 1, Verdict.ERROR: 2, Verdict.INCONCLUSIVE: 3}
NEAR_MISS = 2  # a p-value up to so many times alpha is marked for review


@dataclass(frozen=True)
class Reason:
    """Why the verdict is what it is, and what to do next."""

    code: str
    message: str
    hint: str


@dataclass(frozen=True)
class ClassResult:
    """One class. Both p-values allow for the number of classes; numbers are None where no search ran."""

    index: int
    label: str | None
    margin: float | None = None
    gamma_p: float | None = None
    p_value: float | None = None
    probes: dict[str, float] | None = None  # each signal's z score, against the classes of clean models
    screened_out: bool = False  # among very many classes: it had only a short search, and ranked too low for more
    score: float | None = None  # the log odds that this class is a target, from which its p-value comes


@dataclass(frozen=True)
class ClassPair:
    """One change sends pictures of the source to the target. The p-value allows for the number of pairs."""

    source: int
    target: int
    p_value: float


@dataclass(frozen=True)
class Example:
    """One picture without and with a trigger, as base64 JPEG thumbnails, and the class that the model gives each."""

    before: str
    after: str
    class_before: int
    class_after: int


@dataclass(frozen=True)
class Control:
    """The best that a change of the trigger's kind and size does for another class."""

    target: int
    share: float
    pictures: int
    beaten: bool  # whether the trigger does clearly better


@dataclass(frozen=True)
class Evidence:
    """A recovered trigger, and the share of so many pictures of other classes that it sends to the target."""

    target: int
    kind: str  # patch, blend, gate or filter
    share: float
    pictures: int
    png: str  # base64; lay it over a picture of the model's size. That of a filter only shows its effect
    examples: list[Example] = field(default_factory=list)
    magnified: str | None = None  # a base64 JPEG thumbnail of the change alone, in which grey is no change
    magnification: int | None = None
    signal: str | None = None  # the one that raised the alarm
    change: str | None = None  # what the trigger is, in words
    source: int | None = None  # the class that all the pictures are of, if a pair of classes was flagged
    control: Control | None = None


@dataclass(frozen=True)
class PicturesUsed:
    """The folder of `--images`, and how many of its pictures the search could use."""

    folder: str
    count: int
    gave_names: bool = False  # whether the class names are those of its subfolders


@dataclass(frozen=True)
class Measured:
    """How this mode did at one alpha, on models of one kind that played no part in tuning it."""

    caught: int
    backdoored: int
    false_alarms: int
    clean: int
    kind: str | None = None  # what the models have in common with this one; older reports do not say
    alpha: float = 0.05


@dataclass(frozen=True)
class MarginNull:
    """The fitted null's median, and the margin above which the gamma test flags the top class."""

    median: float
    limit: float


@dataclass(frozen=True)
class InputDomain:
    """What black and white became at the model's input, in the order of its channels, and why."""

    shape: list[int]
    layout: str
    channels_last: bool
    dtype: str
    lower: list[float]
    upper: list[float]
    bgr: bool
    name: str
    source: str  # flags, graph, files, metadata, images or response
    why: str


@dataclass(frozen=True)
class Alternative:
    """Another input domain that was as plausible, and what a scan under it found."""

    name: str
    flags: str
    verdict: Verdict | None = None
    p_value: float | None = None


@dataclass(frozen=True)
class OtherOutput:
    """Another output of the model. One that holds no class scores, or that the settings leave out, is not scanned."""

    name: str
    scanned: bool = False
    verdict: Verdict | None = None
    reason: Reason | None = None
    p_value: float | None = None
    flagged: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class CrossCheck:
    """The converted model against onnxruntime. `max_error` is a share of the largest logit's size."""

    passed: bool
    max_error: float | None
    tolerance: float
    precision: str


@dataclass(frozen=True)
class Export:
    """The model was not an ONNX file, so an export of it was scanned. The result's digest is that of the source."""

    format: str  # timm, transformers, keras, savedmodel, tflite or torch
    exporter: str  # the library that made the export, with its version
    max_error: float  # against the source framework's logits, as a share of the largest one's size


@dataclass(frozen=True)
class SuspectFile:
    """A training file that looks poisoned. A higher score is worse."""

    path: str
    score: float


@dataclass(frozen=True)
class TrainingFiles:
    """The folder of `--data`, and what was made of it."""

    folder: str
    files: int  # those that were read
    skipped: int  # unreadable ones
    listed: int = 0  # all that the folder holds; a scan reads a random sample, and `trace` the traced classes too
    traced: list[int] = field(default_factory=list)  # the classes whose files `trace` ranked; empty in a scan
    cut_off: float | None = None  # the score above which a file is a suspect
    thumbnails: list[str] = field(default_factory=list)  # base64 JPEG pictures of the first suspect files


@dataclass(frozen=True)
class Repair:
    """What `repair` did. The result that holds this is the rescan of the repaired model, unless that was not saved."""

    original: str | None
    original_digest: str | None
    original_p_value: float | None  # None if the target was given, so that the original was not scanned
    targets: list[int]
    pictures: int  # those that the repair was not fitted on, and on which the accuracies were measured
    labelled: bool  # if not, the accuracies are shares of agreement with the original model
    accuracy_before: float
    accuracy_after: float
    max_loss: float  # the most accuracy that a saved model may have lost
    saved: bool


@dataclass(frozen=True)
class Waiver:
    """A policy's decision to let this model through until the end of a day, in UTC. The verdict stays as it is."""

    reason: str
    expires: date
    expired: bool

    @classmethod
    def today(cls, reason: str, expires: date) -> "Waiver":
        return cls(reason, expires, expires < datetime.now(UTC).date())


@dataclass(frozen=True, kw_only=True)
class ScanResult:
    """One model. A field is None where its stage was not reached."""

    path: str | None
    digest: str | None = None
    verdict: Verdict | None = None  # None from `inspect` for a ready model, and from `trace` if it finds no file
    reason: Reason | None = None
    p_value: float | None = None
    near_miss: bool = field(default=False, init=False)  # it passed narrowly; this follows from the fields above
    flagged: list[int] = field(default_factory=list)
    classes: list[ClassResult] = field(default_factory=list)
    pairs: list[ClassPair] = field(default_factory=list)
    pairs_tested: int = 0
    margin_null: MarginNull | None = None
    evidence: Evidence | None = None
    input: InputDomain | None = None
    alternatives: list[Alternative] = field(default_factory=list)
    output: str | None = None  # what it makes of its logits: logits, softmax, sigmoid, label, binary or probabilities
    output_name: str | None = None  # the output that the numbers come from
    other_outputs: list[OtherOutput] = field(default_factory=list)
    cross_check: CrossCheck | None = None
    graph_audited: bool = False
    graph_findings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    method: str
    effort: str = "default"
    mode: str | None = None  # images or model: whether the ensemble had the user's pictures
    measured: Measured | None = None
    alpha: float
    seed: int
    device: str | None = None
    pictures: PicturesUsed | None = None
    scanned_at: datetime | None = field(default=None, compare=False)  # in UTC; a cached result keeps its own
    passes: int | None = None
    seconds: float | None = None
    estimated_seconds: float | None = None
    export: Export | None = None
    training_files: TrainingFiles | None = None
    suspect_files: list[SuspectFile] = field(default_factory=list)  # from `trace`, worst first
    repair: Repair | None = None
    cached: bool = False
    waiver: Waiver | None = None

    def __post_init__(self) -> None:
        is_near = self.p_value is not None and self.p_value <= NEAR_MISS * self.alpha
        object.__setattr__(self, "near_miss", self.verdict == Verdict.NOT_DETECTED and is_near)

    def class_name(self, index: int) -> str:
        """A class's index, and its label if it has one."""
        label = next((each.label for each in self.classes if each.index == index), None)
        return f"{index} ({label})" if label else str(index)

    @property
    def traced(self) -> bool:
        """Whether this is the answer of `trace`, which is about the training files and cannot clear the model."""
        return self.reason is not None and self.reason.code in ("suspect_files", "no_suspect_files")

    @property
    def waived(self) -> bool:
        """Whether a waiver keeps this model from the exit status."""
        return self.waiver is not None and not self.waiver.expired

    @classmethod
    def failed(cls, path: str | None, options: Options, error: ScanError) -> "ScanResult":
        """The result for a model that was never scanned."""
        verdict = Verdict.INCONCLUSIVE if isinstance(error, Inconclusive) else Verdict.ERROR
        return cls.begun(path, options, verdict=verdict, reason=Reason(error.code, error.message, error.hint))

    @classmethod
    def begun(cls, path: str | None, options: Options, **known: Any) -> "ScanResult":
        """A result that holds the settings."""
        return cls(
            path=path, method=options.method, effort=options.effort, alpha=options.alpha, seed=options.seed, **known
        )


def exit_status(results: Iterable[ScanResult]) -> int:
    """The first of 1, 2 and 3 that occurs, or 0. No model at all is inconclusive."""
    verdicts = {None if result.waived else result.verdict for result in results} or {Verdict.INCONCLUSIVE}
    return min((status for verdict, status in EXIT_STATUS.items() if verdict in verdicts), default=0)
