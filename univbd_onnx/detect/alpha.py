"""How alpha is divided among a scan's tests."""

import numpy as np

from univbd_onnx.core.signals import TRAINING_FILES

TRAINING_SHARE = 0.4  # for the test with the training files; all other tests divide the rest as they would the whole
# The score has what the other tests that ran leave over.
SHARES = {"all_to_all": 0.05, "one_source": 0.1, "screening": 0.5}


def weighted(p_values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each test's p-values, divided by its share so that they can be compared with alpha itself (Bonferroni's rule)."""
    shares = SHARES | {"score": 1 - sum(SHARES.get(name, 0) for name in p_values)}
    if TRAINING_FILES in p_values:
        shares = {name: share * (1 - TRAINING_SHARE) for name, share in shares.items()}
    shares |= {TRAINING_FILES: TRAINING_SHARE}
    return {name: np.minimum(values / shares[name], 1) for name, values in p_values.items()}
