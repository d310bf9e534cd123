import numpy as np
import pytest
from scipy import stats

from benchmarks.gamma import flagged_share
from univbd_onnx.detect.gamma import gamma_test
from univbd_onnx.detect.published_test import published_test


@pytest.mark.parametrize("shape", [5, 20, 200])
@pytest.mark.parametrize(("classes", "models"), [(5, 3000), (10, 2000), (43, 800), (1000, 150)])
def test_the_level_holds(classes, models, shape):
    share = flagged_share(classes, shape, models if shape == 5 else models // 4)
    assert share <= 0.065
    assert share > 0.03 or shape > 5  # and is not bought by never flagging


def test_location_and_scale_do_not_matter():
    margins = np.random.default_rng(0).gamma(8, size=12)
    p_values = gamma_test(margins, 0.05)[0]
    for location, scale in [(-50, 1), (1000, 0.01), (0, 1e6)]:
        np.testing.assert_allclose(gamma_test(location + scale * margins, 0.05)[0], p_values, rtol=1e-6)


@pytest.mark.parametrize("test", [gamma_test, published_test])
def test_the_limit_is_where_the_top_class_reaches_alpha(test):
    others = np.random.default_rng(1).gamma(20, size=9)
    limit = test(np.append(others, 1e3), 0.05)[2]
    assert test(np.append(others, limit), 0.05)[0][-1] == pytest.approx(0.05)


def test_a_far_outlier_is_flagged_and_only_it():
    p_values = gamma_test(np.append(np.random.default_rng(2).gamma(20, size=9), 80), 0.05)[0]
    assert p_values[-1] < 1e-3
    assert p_values[:-1].min() > 0.5


def test_equal_margins_are_not_flagged():
    assert gamma_test(np.full(10, 7.0), 0.05)[0].min() > 0.5


def test_the_published_p_value_is_the_published_formula():
    margins = np.random.default_rng(3).gamma(5, size=10)
    fit = stats.gamma.fit(np.sort(margins)[:-1])
    expected = 1 - stats.gamma.cdf(margins.max(), *fit) ** 9
    assert published_test(margins, 0.05)[0].min() == pytest.approx(expected)
