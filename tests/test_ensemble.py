"""The combination of signals, and its fitting."""

import numpy as np
import pytest

from benchmarks.fitting import Design, Sample, fit_null, fit_weights
from benchmarks.zoo import recipes
from tests import graphs
from univbd_onnx.detect.calibration import calibration
from univbd_onnx.detect.tail import gap_test
from univbd_onnx.model.features import Features


def signals(rng, names, classes=10):
    return {name: rng.gamma(10, size=classes) for name in names}


@pytest.mark.parametrize("mode", ["images", "model"])
def test_a_class_far_out_in_the_patch_and_the_margin_is_flagged_whatever_its_weights_look_like(mode):
    fitted = calibration(mode)
    found = signals(np.random.default_rng(0), fitted.terms)
    for name, values in found.items():
        values[2] *= 30 if name in ("patch", "margin", "outside_class") else 0.01 if "weight" in name else 1
    p_values = fitted.null.p_values(fitted.unmasked(found), 10)
    assert p_values[2] < 0.05 < np.delete(p_values, 2).min()


@pytest.mark.parametrize("mode", ["images", "model"])
@pytest.mark.parametrize("classes", [5, 100, 1000])
def test_equal_classes_are_not_flagged(mode, classes):
    fitted = calibration(mode)
    scores = fitted.scores(fitted.standing({name: np.full(classes, 3.0) for name in fitted.terms}))
    assert fitted.null.p_values(scores, classes).min() > 0.5


@pytest.mark.parametrize("targets", [[2, 7], [1, 2, 7]])
def test_equal_targets_do_not_hide_one_another(targets):
    fitted = calibration("images")
    found = signals(np.random.default_rng(0), fitted.terms)
    for name in ("patch", "outside_class"):
        found[name][targets] = 200
    assert fitted.null.p_values(fitted.scores(fitted.standing(found)), 10).min() > 0.01
    assert np.flatnonzero(fitted.null.p_values(fitted.unmasked(found), 10) < 0.01).tolist() == targets


@pytest.mark.parametrize(("draw", "least"), [("exponential", 0.04), ("normal", 0.0)])
def test_the_gap_test_holds_its_level(draw, least):
    values = getattr(np.random.default_rng(0), draw)(size=(3000, 300))
    assert least <= np.mean([gap_test(each, 30).min() <= 0.05 for each in values]) < 0.06


def test_a_fitted_calibration_finds_the_telling_signal_and_holds_its_level():
    rng, names = np.random.default_rng(0), ["margin", "weight_sum"]
    samples = [Sample(signals(rng, names), 0 if number % 2 else None) for number in range(200)]
    for sample in samples[1::2]:
        sample.signals["margin"][0] *= 3
    fitted = fit_weights(samples, Design(("weight_sum",), ("margin",)))
    assert fitted.terms["margin"].weight > 5 * fitted.terms["weight_sum"].weight

    clean = [fitted.scores(fitted.standing(signals(rng, names))) for _ in range(2300)]
    fitted = fit_null(fitted, clean[:300])
    assert 0.02 < np.mean([fitted.null.p_values(scores, 10).min() <= 0.05 for scores in clean[300:]]) < 0.06


def test_the_features_of_a_linear_head_give_its_weights():
    head = graphs.dense_weights(6, values=10)
    features = Features(graphs.classifier(graphs.dense(after="r = Relu(z)\n y = Gemm(r, head)", head=head)))
    logits, values = features(graphs.noise(3, 3, 8, 8))
    np.testing.assert_allclose(values.numpy() @ head, logits, atol=1e-4)
    np.testing.assert_allclose(features.weights(graphs.noise(1, 3, 8, 8)), head.T, atol=1e-6)


@pytest.mark.parametrize("batch", ["N", "2"])
def test_the_features_of_a_convolutional_head_are_its_channel_means(batch):
    kernel, pixels = graphs.dense_weights(3, values=6)[:, :, None, None], graphs.noise(3, 3, 8, 8)
    body = "c = Conv(x, kernel)\n p = GlobalAveragePool(c)\n y = Flatten(p)"
    features = Features(graphs.classifier(graphs.model(body, takes=f"float[{batch},3,8,8] x", kernel=kernel)))
    np.testing.assert_allclose(features(pixels)[1], pixels.mean((2, 3)), atol=1e-6)
    np.testing.assert_allclose(features.weights(pixels[:1]), kernel[:, :, 0, 0], atol=1e-5)


def test_the_zoo_keeps_an_attack_and_an_architecture_back():
    drawn = {
        split: [recipes.draw(slot, n) for slot in recipes.slots(split) for n in range(5)] for split in recipes.SIZES
    }
    for split, expected in (("dev", False), ("final", True)):
        assert any(recipe.attack == recipes.KEPT_BACK_ATTACK for recipe in drawn[split]) == expected
        assert any(recipe.architecture == recipes.KEPT_BACK_ARCHITECTURE for recipe in drawn[split]) == expected
    assert not {recipe.seed for recipe in drawn["dev"]} & {recipe.seed for recipe in drawn["final"]}
