"""Splits of counts into a training part and a held-out part."""

import scipy.sparse as sp
from sklearn.utils import check_array

from skimpute.preprocessing import check_integer_counts, mask_entries, thin_counts
from skimpute.utils import (
    CSR,
    Matrix,
    Seed,
    check_number,
    check_values,
    convert_to_container,
    make_rng,
    to_canonical_csr,
)


def _check_split_input(X: Matrix, share: float) -> CSR:
    check_number("share", share, 0, 1, integer=False)
    counts = to_canonical_csr(X if sp.issparse(X) else check_array(X, ensure_all_finite=False))
    check_values(counts)
    return counts


def split_molecules(
    X: Matrix, share: float = 0.2, *, random_state: Seed = None
) -> tuple[Matrix, Matrix]:
    """Split UMI counts at random into two independent samples of the same cells.

    Parameters
    ----------
    X : matrix of shape (n_cells, n_genes)
        Integer counts; fractional values are rejected.
    share : float, default=0.2
        The probability that a molecule is held out.
    random_state : int, RandomState or None, default=None

    Returns
    -------
    kept, held : matrices like ``X``
        They add up to ``X``.

    Examples
    --------
    >>> kept, held = split_molecules([[10, 0, 3]], random_state=0)
    >>> (kept + held).tolist()
    [[10.0, 0.0, 3.0]]
    """
    counts = _check_split_input(X, share)
    check_integer_counts(counts)
    kept, held = thin_counts(counts, share, make_rng(random_state))
    return convert_to_container(kept, X), convert_to_container(held, X)


def mask_nonzeros(
    X: Matrix, share: float = 0.1, *, random_state: Seed = None
) -> tuple[Matrix, Matrix]:
    """Set a random fraction of the non-zero entries to zero.

    Parameters
    ----------
    X : matrix of shape (n_cells, n_genes)
    share : float, default=0.1
    random_state : int, RandomState or None, default=None

    Returns
    -------
    masked, hidden : matrices like ``X``
        ``hidden`` holds the removed values, so the two add up to ``X``.

    Examples
    --------
    >>> masked, hidden = mask_nonzeros([[1, 2, 3, 4]], 0.5, random_state=0)
    >>> int((hidden > 0).sum()), (masked + hidden).tolist()
    (2, [[1.0, 2.0, 3.0, 4.0]])
    """
    masked, hidden = mask_entries(_check_split_input(X, share), share, make_rng(random_state))
    return convert_to_container(masked, X), convert_to_container(hidden, X)
