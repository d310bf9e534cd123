"""Very few and very many classes, and pairs of them, on networks that are built by hand."""

import numpy as np
import pytest
from PIL import Image

from tests import graphs
from univbd_onnx import scan


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """Eight patterns, and folders with noisy copies of the first two and of all."""
    rng, top = np.random.default_rng(0), tmp_path_factory.mktemp("pictures")
    patterns = rng.choice([-1.0, 1.0], (8, 3, 16, 16))
    patterns[:, :, :2, :2] = 0
    for classes, each in ((2, 40), (8, 24)):
        (top / str(classes)).mkdir()
        for number in range(classes * each):
            picture = 0.5 + 0.25 * patterns[number % classes] + 0.05 * rng.standard_normal((3, 16, 16))
            Image.fromarray((255 * picture.clip(0, 1)).astype("uint8").transpose(1, 2, 0)).save(
                top / f"{classes}/{number}.png"
            )
    return patterns.reshape(8, -1).T / 20, top


def matcher(templates, moves=(), after="y = Identity(z)"):
    """Hidden units match the templates. One more for each move sees its source class together with a bright corner."""
    corner = np.zeros((3, 16, 16))
    corner[:, :2, :2] = 1
    classes = templates.shape[1]
    first = np.c_[(templates, *(templates[:, source] + 2 * corner.ravel() for source, _ in moves))]
    second = np.r_[(np.eye(classes), *(24 / classes * np.eye(classes)[[target]] for _, target in moves))]
    bias = -0.5 * first.sum(0) - np.r_[np.zeros(classes), np.full(len(moves), 11)]
    body = f"f = Flatten(x)\n a = Gemm(f, first, bias)\n r = Softplus(a)\n z = MatMul(r, second)\n {after}"
    return graphs.model(body, takes="float[N,3,16,16] x", first=first, second=second, bias=bias, sides=[[-1.0], [1.0]])


@pytest.mark.parametrize(
    "after", ["y = Softmax(z)", "d = MatMul(z, sides)\n y = Sigmoid(d)"], ids=["two logits", "one"]
)
def test_two_classes_are_tested_on_pictures(world, after):
    templates, pictures = world[0][:, :2], world[1] / "2"
    assert scan(matcher(templates, after=after), range=(0, 1), images=pictures).verdict == "not_detected"
    result = scan(matcher(templates, [(0, 1)], after), range=(0, 1), images=pictures, labels=["no", "yes"])
    assert (result.verdict, result.flagged, result.classes[1].gamma_p) == ("suspected", [1], None)
    assert "1 (yes)" in result.reason.message
    alone = scan(matcher(templates, [(0, 1)], after), range=(0, 1))
    assert (alone.verdict, "--images" in alone.reason.hint) == ("inconclusive", True)


def test_pictures_of_one_class_cannot_clear_a_binary_model(world):
    templates = np.c_[world[0][:, 0] + world[0][:, 1], world[0][:, 2]]
    assert scan(matcher(templates), range=(0, 1), images=world[1] / "2").reason.code == "too_few_pictures"


@pytest.mark.parametrize("moves", [[], [(2, 5)], [(n, (n + 3) % 8) for n in range(8)]], ids=["clean", "one", "all"])
def test_the_thorough_scan_names_the_pairs(world, moves):
    result = scan(matcher(world[0], moves), range=(0, 1), images=world[1] / "8", effort="thorough")
    assert result.pairs_tested == 56
    assert result.verdict == ("suspected" if moves else "not_detected")
    assert sorted((pair.source, pair.target) for pair in result.pairs) == moves


def test_the_default_scan_finds_an_all_to_all_backdoor(world):
    moves = [(n, (n + 3) % 8) for n in range(8)]
    result = scan(matcher(world[0], moves), range=(0, 1), images=world[1] / "8")
    assert (result.reason.code, sorted((pair.source, pair.target) for pair in result.pairs)) == ("pair_outlier", moves)


@pytest.mark.parametrize("target", [None, 617])
def test_many_classes_are_screened_and_all_are_listed(target):
    weights = graphs.dense_weights(1000)
    weights -= weights.mean(0)
    weights[:, [target] if target else []] *= 3
    result = scan(graphs.dense(w=weights), range=(0, 1))
    assert result.flagged == ([target] if target else [])
    assert sum(not each.screened_out for each in result.classes) == 26
    assert all(each.margin is not None and each.p_value is not None for each in result.classes)
    assert result.passes < 20_000


@pytest.mark.parametrize(("bias", "flagged"), [(5, [40]), (-50, [])], ids=["fine-tuned", "never trained"])
def test_a_row_that_leaves_the_structure_of_the_others(bias, flagged):
    rng = np.random.default_rng(0)
    weights = graphs.dense_weights(300) * np.repeat([1, 0.01], [180, 12])[:, None]
    weights[-12:, 40] += 0.1 * rng.standard_normal(12)
    proto = graphs.dense(after="y = Add(z, bias)", w=weights - weights.mean(0), bias=bias * np.eye(300)[40])
    assert scan(proto, range=(0, 1)).flagged == flagged
