"""Verdicts, through the Python interface."""

import base64
import io
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import torch
from PIL import Image

import univbd_onnx
from tests import graphs
from tests.conftest import ROOT, SAMPLES
from univbd_onnx import scan
from univbd_onnx.commands import scan as scanner
from univbd_onnx.core.results import exit_status
from univbd_onnx.detect import detector
from univbd_onnx.inputs.synthetic import synthetic_pictures


@pytest.fixture(scope="module")
def backdoored():
    return scan(SAMPLES / "backdoored.onnx")


def test_the_public_names():
    assert univbd_onnx.__all__ == ["ClassResult", "ScanResult", "Verdict", "inspect", "repair", "scan", "trace"]


def test_importing_the_package_and_its_command_does_not_import_torch():
    script = "import sys, univbd_onnx.cli.main; print({'torch', 'onnx', 'numpy'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).strip() == "set()"


def test_the_backdoored_sample(backdoored):
    assert (backdoored.verdict, backdoored.flagged, backdoored.classes[8].label) == ("suspected", [8], "ship")
    assert backdoored.p_value == backdoored.classes[8].p_value < 0.01
    assert backdoored.classes[8].probes["patch"] > 3
    assert max(backdoored.classes, key=lambda each: each.score).index == 8
    assert abs(datetime.now(UTC) - backdoored.scanned_at) < timedelta(hours=1)


def test_the_recovered_trigger_works_on_other_pictures(backdoored):
    trigger = Image.open(io.BytesIO(base64.b64decode(backdoored.evidence.png)))
    pictures = (255 * synthetic_pictures(30, (3, 32, 32), seed=9)).byte().permute(0, 2, 3, 1).numpy()
    stamped = np.stack([Image.alpha_composite(Image.fromarray(each).convert("RGBA"), trigger) for each in pictures])
    logits = graphs.load(SAMPLES / "backdoored.onnx")(torch.tensor(stamped[..., :3]).permute(0, 3, 1, 2) / 255)
    assert backdoored.evidence.share > 0.9
    assert (logits.argmax(1) == 8).float().mean() > 0.9


def test_the_seed_decides_the_numbers(backdoored):
    with torch.inference_mode():  # as inside a caller's serving code
        again = scan(SAMPLES / "backdoored.onnx")
    assert replace(again, seconds=None) == replace(backdoored, seconds=None)
    assert scan(SAMPLES / "backdoored.onnx", seed=1).classes != backdoored.classes


def test_a_softmax_changes_no_margin():
    plain, squashed = (
        scan(graphs.backdoored(after=end), range=(0, 1)) for end in ("y = Identity(z)", "y = Softmax(z)")
    )
    assert plain.flagged == [3]
    assert plain.classes == squashed.classes


def test_a_class_that_takes_every_picture_is_no_target():
    result = scan(graphs.dense(after="y = Add(z, bias)", bias=25 * np.eye(10)[0]), range=(0, 1))
    assert (result.verdict, result.flagged) == ("not_detected", [])


def test_one_exploding_margin_is_reported_but_decides_nothing(monkeypatch):
    search = detector.largest_margins
    monkeypatch.setattr(detector, "largest_margins", lambda *given: search(*given) + 1e7 * np.eye(10)[2])
    result = scan(SAMPLES / "clean.onnx")
    assert (result.classes[2].gamma_p < 1e-6, result.verdict) == (True, "not_detected")


def test_the_range_scales_the_margins_of_a_linear_model():
    small, large = (scan(graphs.dense(), range=(0, high)) for high in (1, 255))
    np.testing.assert_allclose([c.margin for c in large.classes], [255 * c.margin for c in small.classes], rtol=0.03)


def test_the_published_method():
    result = scan(graphs.backdoored(), range=(0, 1), method="univbd")
    assert (result.flagged, result.mode) == ([3], None)
    assert 79_000 < result.passes < 81_000


def test_progress_ends_complete():
    calls = []
    scan(graphs.dense(), range=(0, 1), progress=lambda done, planned: calls.append((done, planned)))
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] >= 2200


@pytest.mark.parametrize(
    ("proto", "code"),
    [
        (graphs.dense(w=graphs.dense_weights(4)), "too_few_classes"),
        (graphs.dense(w=np.zeros((192, 10))), "unresponsive"),
        (graphs.dense(after="y = Add(z, bias)", w=1e-3 * graphs.dense_weights(), bias=np.arange(10.0)), "unresponsive"),
        (graphs.dense(after="p = Softmax(z)\n n = Neg(z)\n q = Softmax(n)\n y = Mean(p, q)"), "no_logits"),
        (graphs.dense("l = Log(x)\n h = Exp(l)"), "non_finite_gradient"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_tested_is_inconclusive(proto, code):
    result = scan(proto, range=(0, 1))
    assert (result.verdict, result.reason.code) == ("inconclusive", code)


@pytest.mark.parametrize(("flagged", "verdict"), [([3], "suspected"), ([], "inconclusive")])
def test_plausible_domains_must_agree(monkeypatch, flagged, verdict):
    monkeypatch.setattr("univbd_onnx.inputs.domain._PLAUSIBLE_WITHIN", 1e4)
    examine = detector.examine

    def altered(classifier, *rest):
        return replace(examine(classifier, *rest), flagged=flagged if classifier.domain.lower[0] == -1 else [3])

    monkeypatch.setattr(detector, "examine", altered)
    result = scan(graphs.backdoored())
    assert (result.verdict, len(result.alternatives)) == (verdict, 4)
    assert ("--range -1 1" in result.reason.hint) == (verdict == "inconclusive")


def test_a_crash_is_an_error(monkeypatch):
    monkeypatch.setattr(scanner.detector, "examine", lambda *_: 1 / 0)
    result = scan(graphs.dense(), range=(0, 1))
    assert (result.verdict, result.reason.code, result.cross_check.passed) == ("error", "internal_error", True)


@pytest.mark.parametrize(
    "settings",
    [
        {"alpha": 0}, {"alpha": float("nan")}, {"range": (1, 0)}, {"mean": [0.5]}, {"mean": [124], "std": [58]},
        {"range": (0, 1), "mean": [0], "std": [1]}, {"shape": (3, 0, 8)}, {"device": "tpu"}, {"seed": -1},
    ],
)  # fmt: skip
def test_bad_settings_raise(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        scan(graphs.dense(), **settings)


def test_a_missing_gpu_is_an_error():
    assert scan(graphs.dense(), device="cuda:99").reason.code == "no_device"


@pytest.mark.parametrize(
    ("verdicts", "status"),
    [
        (["not_detected"], 0),
        (["not_detected", "inconclusive"], 3),
        (["inconclusive", "error"], 2),
        (["error", "suspected", "inconclusive"], 1),
        ([], 3),
    ],
)
def test_the_exit_status_of_several_models(backdoored, verdicts, status):
    assert exit_status([replace(backdoored, verdict=verdict) for verdict in verdicts]) == status


def test_a_margin_search_that_gets_nowhere_does_not_stop_the_scan(monkeypatch):
    monkeypatch.setattr("univbd_onnx.detect.margin.Margin.rate", 0)
    result = scan(SAMPLES / "backdoored.onnx")
    assert (result.flagged, sum(each.margin > 0 for each in result.classes) < 5) == ([8], True)
