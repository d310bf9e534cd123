"""The score, its null, and the tables that they are fitted on."""

from functools import cache

import numpy as np
import pytest
import torch
from scipy import stats

from benchmarks import calibrate, fitting, fitting_groups, tables
from benchmarks.detection import GROUPS
from benchmarks.zoo import recipes
from univbd_onnx.detect import alpha, rates
from univbd_onnx.detect.calibration import calibration, fingerprint
from univbd_onnx.detect.scoring import contrasts
from univbd_onnx.detect.signals import SIGNALS


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """The fit's steps are so small that a second thread only waits, for minutes if the machine is busy."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module", params=calibrate.MODES)
def held_out(request):
    return cross_validated(request.param)


@cache
def cross_validated(mode):
    return tables.read(mode), fitting.held_out_scores(mode, list(SIGNALS))


def is_within(flags, level, tests=1):
    return not flags or stats.binomtest(sum(flags), len(flags), level, alternative="greater").pvalue > 0.05 / tests


@pytest.mark.parametrize("level", [0.01, 0.02, 0.05, 0.1])
def test_the_p_value_holds_alpha_in_cross_validation(held_out, level):
    clean = {e: f["verdict"] == "suspected" for e, f in calibrate.outcomes(*held_out, level).items() if not e.attack}
    assert len(clean) > 150
    assert is_within(list(clean.values()), level)
    for name, member in GROUPS.items():
        assert is_within([flagged for entry, flagged in clean.items() if member(entry)], level, len(GROUPS)), name


@pytest.mark.parametrize("level", [0.01, 0.02, 0.05])
def test_the_p_value_with_training_files_holds_alpha_in_cross_validation(level):
    search = {each.entry.name: scores for each, scores in zip(*cross_validated("images"), strict=True)}
    found = calibrate.folder_outcomes(list(fitting_groups.held_out(tables.read("training_files"), search)), level)
    honest = [each["verdict"] == "suspected" for entry, each in found.items() if not entry.attack]
    assert len(honest) > 150
    assert is_within(honest, level)


@pytest.mark.parametrize("name", tables.NAMES)
def test_the_calibration_is_not_stale(name):
    """After a signal's settings change, run benchmarks.measure and benchmarks.calibrate."""
    assert {sample.fingerprint for sample in tables.read(name)} == {fingerprint()} == {calibration().fingerprint}


@pytest.mark.parametrize("mode", calibrate.MODES)
def test_the_shipped_score_was_fitted_on_the_table(mode):
    samples, shipped = tables.read(mode), calibration().scores[mode]
    fitted = fitting.fit_score(fitting.fitted_on(mode), list(SIGNALS))
    tops = [[score(s.values, s.active, s.circumstances)[0].max() for s in samples] for score in (shipped, fitted)]
    np.testing.assert_allclose(shipped.scaling.mean, fitted.scaling.mean, atol=1e-3)
    assert np.corrcoef(tops)[0, 1] > 0.98


def test_no_model_that_gives_the_stated_rates_was_fitted_on():
    judged = {line.split(",")[0] for line in (tables.FOLDER.parents[1] / "univbd_onnx/detect" / rates.FILE).open()}
    assert len(judged) > 40
    assert not judged & {sample.entry.name for name in tables.NAMES for sample in tables.read(name)}


def test_the_stated_rates_follow_alpha_the_mode_and_the_kind_of_model():
    strict, lax = (rates.measured("images", 10, 128, level) for level in (0.0001, 0.5))
    assert (strict.alpha, strict.kind) == (0.0001, "5 to 100 classes and pictures from 64 px")
    assert (strict.caught < lax.caught, strict.false_alarms < lax.false_alarms) == (True, True)
    assert rates.measured("images", 10, 32, 0.5).backdoored != lax.backdoored
    assert rates.measured("model", 10, 128, 0.05) != rates.measured("images", 10, 128, 0.05)


def test_a_null_recovers_a_known_tail():
    null = fitting.fit_null(np.random.default_rng(0).gumbel(3, 2, 4000))
    assert 0.05 < null.p_values(np.array(stats.gumbel_r(3, 2).isf(0.05))) < 0.075  # a little cautious


def test_three_targets_do_not_hide_one_another():
    values = np.r_[np.linspace(-0.1, 0.1, 7), 2, 2, 2]
    found = contrasts(values, np.ones(10, bool), np.array(0.1))
    assert found[7:].min() > 2 > 5 * found[:7].max()


def test_a_class_outside_the_reference_changes_no_other_contrast():
    values, spread = np.array([0.0, 0.2, 1.0]), np.array(0.1)
    with_spare = contrasts(np.r_[values, -50], np.array([True, True, True, False]), spread)
    np.testing.assert_allclose(with_spare[:3], contrasts(values, np.ones(3, bool), spread))


@pytest.mark.parametrize("others", [[], ["all_to_all"], [*alpha.SHARES, "training_files"]])
def test_the_shares_of_alpha_add_up_to_one(others):
    weighted = alpha.weighted({name: np.array([1e-4]) for name in ["score", *others]})
    assert sum(1e-4 / each[0] for each in weighted.values()) == pytest.approx(1)


def test_p_values_fall_as_the_score_rises():
    p_values = calibration().nulls["images"].p_values(np.array([-1e3, -5, 0, 5, 1e3]))
    assert p_values.tolist() == sorted(p_values, reverse=True)
    assert (p_values[0], p_values[-1] < 1e-100) == (1, True)


def test_only_the_fresh_split_has_the_unseen_triggers_and_architectures():
    unseen = {*recipes.UNSEEN_ATTACKS, *recipes.UNSEEN_ARCHITECTURES}
    drawn = {
        split: [recipes.draw(slot, n) for slot in recipes.slots(split) for n in range(3)] for split in recipes.SIZES
    }
    used = {
        split: {name for each in found for name in (each.attack, each.architecture)} for split, found in drawn.items()
    }
    assert (used["development"] & unseen, used["fresh"] & unseen) == (set(), unseen)
