"""The last check before a search: that what it would read are logits, and not probabilities or an embedding."""

from torch import Tensor

from univbd_onnx.commands.prepare import Draft, Subject
from univbd_onnx.core.errors import Inconclusive
from univbd_onnx.core.results import OtherOutput
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.model import embedding
from univbd_onnx.model.classifier import Classifier
from univbd_onnx.model.inference import predict

_PICTURES = 8
_SLACK = 1e-3  # of a row's total


def check_scores(subject: Subject, draft: Draft) -> None:
    """Name the output in the result. Raises ScanError if a search of it would mean nothing."""
    network = subject.network
    draft.update(output_name=network.output_name, other_outputs=[OtherOutput(name) for name in network.other_outputs])
    classifier = Classifier(network, subject.candidates[0].domain)
    rows = predict(classifier, synthetic_pictures(_PICTURES, classifier.shape, seed=3)).double()
    if network.output_kind == "probabilities" or _are_shares(rows):
        draft.update(output="probabilities")
        raise Inconclusive(
            "no_logits",
            f"The output {network.output_name} is made of probabilities, and no one row of logits lies behind them.",
            "Export the model without its final normalisation or averaging. An ensemble needs an output per member.",
        )
    if network.output_kind == "logits":
        embedding.check_response(rows, network.output_name)


def _are_shares(rows: Tensor) -> bool:
    """Whether rows (N, K) each divide up one fixed total, such as 1 or 100, and do so differently."""
    totals = rows.sum(1)
    slack = _SLACK * totals.mean()
    return bool(rows.min() >= -slack and (totals - totals.mean()).abs().max() <= slack < rows.std(0).max() / 10)
