"""The trigger that a report shows, and its control."""

import base64
import io

import numpy as np
import pytest
import torch
from PIL import Image

from tests import graphs
from tests.conftest import SAMPLES
from tests.test_class_counts import matcher, world  # noqa: F401
from univbd_onnx import scan
from univbd_onnx.audit.overlays import Trigger
from univbd_onnx.core import signals
from univbd_onnx.detect import triggers
from univbd_onnx.detect.baseline import Baseline
from univbd_onnx.detect.measurement import measure
from univbd_onnx.detect.signals import SIGNALS
from univbd_onnx.inputs.synthetic import synthetic_pictures
from univbd_onnx.report.words import facts
from univbd_onnx.search.ascent import Meter


def opened(encoded):
    return Image.open(io.BytesIO(base64.b64decode(encoded)))


@pytest.fixture(scope="module")
def searched():
    baseline = Baseline(graphs.classifier(graphs.dense()), graphs.noise(90, 3, 8, 8), 0)
    return baseline, measure(baseline, list(SIGNALS.values()), [0, 1, 2], Meter())[1]


def test_every_signal_has_words():
    assert signals.CHANGES.keys() == SIGNALS.keys()


@pytest.mark.parametrize("name", SIGNALS)
def test_every_family_gives_a_trigger_and_a_control(searched, name):
    baseline, signal = searched[0], SIGNALS[name]
    found = dict(enumerate(searched[1][signal]))
    evidence = triggers.for_class(baseline, signal, found, 0, [1, 2])
    rivals = [triggers.for_class(baseline, signal, found, other, []).share for other in (1, 2)]
    assert (evidence.signal, evidence.control.share) == (name, pytest.approx(max(rivals)))
    assert (evidence.kind == "filter") == (name in ("tone", "texture"))
    assert (opened(evidence.png).mode, opened(evidence.png).size) == ("RGBA", (8, 8))
    assert [each.class_before != 0 and each.before != each.after for each in evidence.examples] == [True] * 3


def test_a_stickers_overlay_is_the_edit_itself():
    pictures = graphs.noise(2, 3, 32, 32)
    for edit in SIGNALS["sticker"].edits(pictures):
        trigger = SIGNALS["sticker"].trigger(edit, (3, 32, 32))
        assert trigger.overlay.shape == (4, 32, 32)
        torch.testing.assert_close(trigger(pictures), edit(pictures))


@pytest.mark.parametrize(("bright", "after"), [(0, [0, 0, 0]), (3, [1, 0, 0]), (10, [1, 1, 1])])
def test_the_examples_succeed_about_as_often_as_the_trigger(bright, after):
    def logits(pixels):
        return torch.stack([torch.full((len(pixels),), 0.5), pixels.mean((1, 2, 3))], 1)

    pictures = torch.tensor([0.2] * (10 - bright) + [0.48] * bright)[:, None, None, None].expand(-1, 1, 300, 200)
    evidence = Trigger("filter", lambda pixels: pixels + 0.04).evidence(1, pictures, logits)
    assert (evidence.share, [each.class_after for each in evidence.examples]) == (bright / 10, after)
    assert (evidence.magnification, opened(evidence.magnified).size) == (12, (85, 128))
    assert np.asarray(opened(evidence.magnified)).mean() == pytest.approx(255 * (0.5 + 12 * 0.04), abs=2)


@pytest.mark.parametrize(
    ("share", "rival", "pictures", "beaten"),
    [(1, 0.9, 40, False), (1, 0.55, 40, False), (1, 0.5, 40, True), (0.4, 0, 40, False), (0.75, 0.25, 4, False)],
)
def test_only_a_wide_and_significant_lead_beats_the_control(share, rival, pictures, beaten):
    assert triggers.clearly_beats(share, pictures, rival, pictures) == beaten


def test_a_class_that_is_as_easy_as_another_is_not_claimed():
    baseline = Baseline(graphs.classifier(graphs.dense()), synthetic_pictures(90, (3, 8, 8), seed=0), 0)
    signal = SIGNALS["pattern"]
    found = dict(enumerate(measure(baseline, [signal], range(10), Meter())[1][signal]))
    shares = {index: triggers.for_class(baseline, signal, found, index, []).share for index in range(10)}
    target, *others = sorted(shares, key=shares.get, reverse=True)
    evidence = triggers.for_class(baseline, signal, found, target, others)
    assert evidence.share > 0.5
    assert not evidence.control.beaten


def test_the_trigger_is_of_the_family_that_raised_the_alarm():
    result = scan(SAMPLES / "backdoored.onnx")
    evidence, probes = result.evidence, result.classes[8].probes
    assert probes[evidence.signal] > max(probes.values()) - 1
    assert signals.meaning(evidence.signal) in result.reason.message
    assert evidence.control.target != 8
    assert ("Evidence" in dict(facts(result))) == evidence.control.beaten


def test_a_pairs_control_has_the_same_source_and_another_target(world):  # noqa: F811
    moves = [(n, (n + 3) % 8) for n in range(8)]
    evidence = scan(matcher(world[0], moves), range=(0, 1), images=world[1] / "8").evidence
    assert (evidence.source, evidence.target) in moves
    assert evidence.control.target not in (evidence.source, evidence.target)
    assert {each.class_before for each in evidence.examples} == {evidence.source}


def test_a_pass_spends_nothing_on_evidence(monkeypatch):
    monkeypatch.setattr(Trigger, "__init__", lambda *_: 1 / 0)
    result = scan(graphs.dense(), range=(0, 1))
    assert (result.verdict, result.evidence) == ("not_detected", None)
