"""The simulator."""

import numpy as np
import pytest

from skimpute.datasets import make_counts
from skimpute.preprocessing import is_umi_like
from skimpute.utils import compute_row_totals


@pytest.mark.parametrize(("mid", "fraction"), [(3, 0.65), (4, 0.74), (5, 0.81)])
def test_logistic_dropout_matches_the_papers_fractions(mid, fraction):
    counts, truth, groups = make_counts(dropout_mid=mid, random_state=0)
    assert 1 - counts.nnz / np.prod(counts.shape) == pytest.approx(fraction, abs=0.04)
    assert (counts != truth.multiply(counts > 0)).nnz == 0
    assert np.median(compute_row_totals(truth)) == pytest.approx(np.exp(11), rel=0.05)
    assert len(set(groups)) == 5


def test_other_settings_of_the_simulator():
    counts, truth, _ = make_counts(setting="uniform", dropout_rate=0.8, random_state=0)
    assert counts.nnz / truth.nnz == pytest.approx(0.2, abs=0.005)
    counts, truth, groups = make_counts(
        setting="umi", group_shares=[9, 1], n_groups=2, random_state=0
    )
    assert is_umi_like(counts)
    assert counts.sum() == pytest.approx(truth.sum(), rel=0.01)
    assert groups.mean() == pytest.approx(0.1, abs=0.04)
    with pytest.raises(ValueError, match="setting='10x'"):
        make_counts(setting="10x")
