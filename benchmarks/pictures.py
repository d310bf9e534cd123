"""Do more pictures change the score? Compares about 100 with all that a development model's folders hold."""

from fnmatch import fnmatch

import numpy as np
import torch

from benchmarks import corpus
from benchmarks.corpus import Entry
from benchmarks.measure import suits
from univbd_onnx.core.options import Options
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.calibration import calibration
from univbd_onnx.detect.measurement import measure
from univbd_onnx.detect.scoring import Circumstances
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.inputs.folder import Folder
from univbd_onnx.inputs.pictures import read_pictures
from univbd_onnx.search.ascent import Meter


def top_scores(entry: Entry) -> list[float]:
    """The target's score, or a clean model's top one, with the `clean` pictures and with the `test` ones too."""
    classifier, found = corpus.in_unit_range(entry.path), []
    parts = [read_pictures(Folder.at(entry.path.parent / name), classifier.shape).pixels for name in ("clean", "test")]
    for pictures in (parts[0], torch.cat(parts)):
        baseline = Baseline(classifier, pictures, seed=1)
        values, active = measure(baseline, list(SIGNALS.values()), range(entry.classes), Meter())[0], baseline.active
        scores = calibration().scores["images"](
            values, active.numpy(), Circumstances.of(classifier.shape, int(active.sum()))
        )[0]
        found.append(scores[list(entry.targets) or slice(None)].max())
    return found


def main() -> None:
    parser = corpus.arguments(__doc__)
    parser.add_argument("--only", nargs="+", default=["*"], help="globs of ARCHITECTURE/NAME")
    parser.add_argument("--most-classes", type=int, default=100)
    args = parser.parse_args()
    entries = [e for e in corpus.entries(args.work) if e.origin == "realistic" and suits(e, "images")]
    entries = [e for e in entries if any(fnmatch(f"{e.architecture}/{e.name}", glob) for glob in args.only)]
    entries = [e for e in entries if e.classes <= args.most_classes]
    scores = np.array(corpus.in_parallel(top_scores, entries, args.jobs))
    flagged = calibration().nulls["images"].p_values(scores) <= Options.alpha
    for name, attacked in (("Backdoored", True), ("Clean", False)):
        among = np.array([bool(entry.attack) == attacked for entry in entries])
        means, counts = scores[among].mean(0).round(2), flagged[among].sum(0)
        print(f"{name}, {among.sum()} models: mean scores {means}, flagged {counts}")


if __name__ == "__main__":
    main()
