"""Scorers that hide counts and ask the imputer for them."""

from typing import Any

from skimpute.core import PipelineAdapter, sample_scored_cells
from skimpute.metrics._prediction import masking_gain, molecule_gain
from skimpute.metrics._routing import request_batch
from skimpute.preprocessing import check_integer_counts, mask_entries, thin_counts
from skimpute.utils import Estimator, Matrix, Seed, check_counts, convert_to_container, make_rng


@request_batch
def molecule_scorer(
    estimator: Estimator, X: Matrix, y: Any = None, *, random_state: Seed = 0, batch: Any = None
) -> float:
    """Hold out a fifth of the molecules, and return the `molecule_gain` in millinats.

    For UMI counts only: fractional values are rejected, and on read counts it rewards copying.

    Parameters
    ----------
    estimator : imputer or Pipeline
        A clone is fitted on what is not hidden of ``X``.
    X : matrix of shape (n_cells, n_genes)
        Raw counts. At most 4,000 cells are scored.
    y : ignored
    random_state : int, RandomState or None, default=0
        Fixed, so that all candidates of a search meet the same test.
    batch : array-like, optional
        Passed to the imputer. With metadata routing, a search supplies it.

    Examples
    --------
    >>> from skimpute import StackingDenoiser
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(300, 500, 3, setting="umi", depth=1000, random_state=0).counts
    >>> molecule_scorer(StackingDenoiser(random_state=0), X) > 10
    True
    """
    rng = make_rng(random_state)
    X, batch = sample_scored_cells(X, rng, batch)
    counts = check_counts(X)
    check_integer_counts(counts)
    kept, held = thin_counts(counts, 0.2, rng)
    return molecule_gain(
        kept,
        held,
        PipelineAdapter(estimator, counts, batch).impute(convert_to_container(kept, X)),
    )


@request_batch
def masking_scorer(
    estimator: Estimator, X: Matrix, y: Any = None, *, random_state: Seed = 0, batch: Any = None
) -> float:
    """Hide a tenth of the non-zero entries, and return the `masking_gain`.

    It suits read counts and TPM, and pays for filling zeros that were never hidden. The
    parameters are those of `molecule_scorer`.

    Examples
    --------
    >>> from skimpute import TsImputer
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(150, 300, random_state=0).counts
    >>> masking_scorer(TsImputer(random_state=0), X) > 0
    True
    """
    rng = make_rng(random_state)
    X, batch = sample_scored_cells(X, rng, batch)
    counts = check_counts(X)
    masked, hidden = mask_entries(counts, 0.1, rng)
    return masking_gain(
        masked,
        hidden,
        PipelineAdapter(estimator, counts, batch).impute(convert_to_container(masked, X)),
    )
