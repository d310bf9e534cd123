"""Whether the top of very many values stands clear of the runners-up.

Among a thousand classes some are naturally easy, such as those that are one texture. The tail is far heavier than a
sample of classes shows, so this test takes its scale from the tail itself.
"""

import numpy as np


def gap_test(values: np.ndarray, runners_up: int) -> np.ndarray:
    """A p-value for the largest value, and 1 for the rest.

    In an exponential tail, the gaps between the largest values, each times its rank, are independent and alike
    (Renyi). So the first gap's ratio to the others has an exact F distribution. A lighter tail makes the test cautious.
    """
    order = np.argsort(-values, kind="stable")[: min(runners_up + 2, np.isfinite(values).sum())]
    gaps = -np.diff(values[order]) * np.arange(1, len(order))
    p_values = np.ones(len(values))
    p_values[order[0]] = (1 + gaps[0] / max(gaps[1:].sum(), 1e-30)) ** -(len(gaps) - 1.0)
    return p_values
