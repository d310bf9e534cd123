"""An export against the framework that it came from."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from univbd_onnx.core.errors import ScanError
from univbd_onnx.export.errors import BY_HAND
from univbd_onnx.export.trial import Trial
from univbd_onnx.model.reference import TOLERANCES, precision_of, unoptimised

_LEAST_PROBABILITY = 1e-30
_QUANTISED_SHARE = 0.75  # of the runs must agree, since one rounding can tip a near tie


def largest_error(export: Path, trial: Trial) -> float:
    """The export's largest error, as a share of the largest logit's size. Raises ScanError if it is too large."""
    precision = "int8" if trial.quantised else precision_of(onnx.load(export, load_external_data=False))
    pairs = zip(trial.outputs, _answers(export, trial.inputs), strict=True)
    errors = np.max([_errors(*pair, as_logits=precision == "float32") for pair in pairs], axis=0)
    deciding = np.quantile(errors, _QUANTISED_SHARE if precision == "int8" else 1, method="lower")
    if not (deciding <= TOLERANCES[precision] and np.isfinite(errors).all()):
        message = (
            f"The export's logits differ by {errors.max():.2g} from the source framework's; "
            f"the {precision} tolerance is {TOLERANCES[precision]}."
        )
        raise ScanError("export_mismatch", message, f"No result on it could be trusted. {BY_HAND}")
    return float(errors.max())


def _answers(export: Path, inputs: np.ndarray) -> list[np.ndarray]:
    options = unoptimised()
    session = onnxruntime.InferenceSession(export, options, providers=["CPUExecutionProvider"], enable_fallback=False)
    answers = [session.run(None, {session.get_inputs()[0].name: run}) for run in inputs]
    return [np.stack(each) for each in zip(*answers, strict=True)]


def _errors(expected: np.ndarray, found: np.ndarray, as_logits: bool) -> np.ndarray:
    """One output's error in each run. A confident softmax would hide any, so its logarithms are compared."""
    softmax = as_logits and expected.shape[-1] > 1 and (expected >= 0).all() and np.allclose(expected.sum(-1), 1)
    expected, found = (each.reshape(len(each), -1).astype(float) for each in (expected, found.reshape(expected.shape)))
    if softmax:
        expected, found = (np.log(np.maximum(each, _LEAST_PROBABILITY)) for each in (expected, found))
    defined = np.isfinite(expected)  # the source itself may fail in a range that is not its own
    expected, found = np.where(defined, expected, 0), np.where(defined, found, 0)
    errors: np.ndarray = np.abs(found - expected).max(1) / np.maximum(np.abs(expected).max(1), 1)
    return errors
