"""Derivation of seeds and generators from one ``random_state``."""

import zlib

import numpy as np
from sklearn.base import clone
from sklearn.utils import check_random_state

from skimpute.utils.typing import Array, Estimator, Seed

_MAX_SEED = 2**31 - 1


def make_rng(random_state: Seed) -> np.random.Generator:
    """Return a NumPy generator for a scikit-learn ``random_state``."""
    return np.random.default_rng(check_random_state(random_state).randint(_MAX_SEED))


def draw_seed(rng: np.random.Generator) -> int:
    """Draw an integer seed for a library that takes no generator."""
    return int(rng.integers(_MAX_SEED))


def clone_with_seed(estimator: Estimator, seed: int, *, override: bool = False) -> Estimator:
    """Clone an estimator, and seed each ``random_state`` in it that is still ``None``."""
    cloned = clone(estimator)
    unset = {
        name: seed
        for name, value in cloned.get_params().items()
        if name.rpartition("__")[2] == "random_state" and (override or value is None)
    }
    return cloned.set_params(**unset) if unset else cloned


def perturb_sums(sums: Array) -> Array:
    """Return ``sums`` of counts with noise of half their sampling error, for a model to store.

    The difference of two exact sums can be a single cell. The seed comes from the sums, so it
    cannot be derived from a model file.
    """
    values = np.ascontiguousarray(sums, np.float32)
    noise = np.random.default_rng(zlib.crc32(values.data)).random(values.shape, np.float32)
    # A uniform variable on (-1, 1) has the variance 1 / 3.
    return np.asarray(values + (2 * noise - 1) * np.minimum(np.sqrt(0.75 * values), values))
