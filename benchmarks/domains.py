"""Does a model keep its verdict when it expects another input range, and no flag says so?

Each model of --models gets a first 1x1 convolution that undoes the new scaling. So it computes the same
function, the scaling is in its weights, and the graph shows no preprocessing to read.
"""

import argparse
from collections import Counter
from functools import partial

import numpy as np
import onnx

from benchmarks import corpus
from benchmarks.detection import outcome
from univbd_onnx import scan
from univbd_onnx.inputs.conventions import ranged, standardised
from univbd_onnx.model.classifier import Domain


def expecting(model: onnx.ModelProto, domain: Domain) -> onnx.ModelProto:
    """Change a model that takes RGB pixels in 0..1 into one that takes this domain."""
    lower, upper = (np.array(bound[::-1] if domain.bgr else bound) for bound in (domain.lower, domain.upper))
    kernel = np.diag(1 / (upper - lower))[:, :: -1 if domain.bgr else 1, None, None]
    for name, array in (("undo_kernel", kernel), ("undo_bias", -lower / (upper - lower))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    first = model.graph.input[0]
    model.graph.node.insert(0, onnx.helper.make_node("Conv", ["scaled", "undo_kernel", "undo_bias"], [first.name]))
    first.name = "scaled"
    model.ClearField("metadata_props")
    return model


def compare(entry: corpus.Entry, args: argparse.Namespace, scaling: str) -> str:
    """kept, inconclusive or opposite."""

    def run() -> dict[str, object]:
        channels = 1 if entry.dataset == "mnist" else 3
        mean, std = ([0.1307], [0.3081]) if channels == 1 else ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        candidate = ranged(0, 255, channels) if scaling == "bytes" else standardised(mean, std, channels)
        result = scan(expecting(onnx.load(entry.path), candidate.domain))
        return {"verdict": result.verdict, "domains": [each.name for each in (result.input, *result.alternatives)]}

    verdict = corpus.cached(args.cache / "results" / f"{entry.path.stem}-{scaling}.json", run)["verdict"]
    if verdict == outcome(entry, args, "model", seed=0)["verdict"]:
        return "kept"
    return "opposite" if verdict in ("suspected", "not_detected") else verdict


def main() -> None:
    args = corpus.arguments(__doc__).parse_args()
    entries = corpus.listed(args.models)
    for scaling in ("bytes", "standardised"):
        endings = corpus.in_parallel(partial(compare, args=args, scaling=scaling), entries, args.jobs)
        print(scaling, dict(Counter(endings)), flush=True)
        for entry, ending in zip(entries, endings, strict=True):
            if ending != "kept":
                print(f"  {entry.path.stem}: {ending}")


if __name__ == "__main__":
    main()
