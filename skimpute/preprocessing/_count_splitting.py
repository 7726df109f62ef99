"""Random splits of counts into a training part and a held-out part."""

import numpy as np

from skimpute.preprocessing._count_type import is_integer_valued
from skimpute.utils import CSR, Array, drop_zeros, replace_data, to_csr


def _build_split(X: CSR, kept: Array, held_out: Array) -> tuple[CSR, CSR]:
    first, second = (
        drop_zeros(replace_data(X, values.astype(X.dtype, copy=False)))
        for values in (kept, held_out)
    )
    return first, second


def thin_counts(X: CSR, fraction: float, rng: np.random.Generator) -> tuple[CSR, CSR]:
    """Return the molecules kept and those held out, each with probability ``fraction``.

    Fractional counts are first rounded at random, which keeps their expectation.
    """
    integers = np.floor(X.data)
    if not np.array_equal(integers, X.data):
        integers += rng.random(len(integers)) < X.data - integers
    # Most counts are 1, for which a uniform draw is much cheaper than a binomial one.
    held = ((rng.random(len(integers), np.float32) < fraction) & (integers == 1)).astype(X.dtype)
    multiples = np.flatnonzero(integers > 1)
    held[multiples] = rng.binomial(integers[multiples].astype(np.int64), fraction)
    return _build_split(X, integers - held, held)


def check_integer_counts(X: CSR) -> None:
    """Reject values that cannot be counts of molecules."""
    if not is_integer_valued(X.data):
        raise ValueError(
            "X has fractional values, such as TPM or estimated counts. Only integer UMI counts "
            "can be split into molecules; use mask_nonzeros or masking_scorer instead."
        )


def mask_entries(X: CSR, fraction: float, rng: np.random.Generator) -> tuple[CSR, CSR]:
    """Return ``X`` without a fraction of its non-zero entries, and those entries."""
    held_out = np.zeros(X.nnz, bool)
    held_out[rng.choice(X.nnz, round(fraction * X.nnz), replace=False, shuffle=False)] = True
    return _build_split(X, X.data * ~held_out, X.data * held_out)


def shuffle_genes(X: CSR, genes: Array, rng: np.random.Generator) -> CSR:
    """Return ``X`` with each of the genes shuffled across the cells on its own."""
    columns = X.tocsc()
    for gene in genes:
        entries = slice(*columns.indptr[gene : gene + 2])
        size = entries.stop - entries.start
        columns.indices[entries] = rng.choice(X.shape[0], size, replace=False)
    columns.has_sorted_indices = False
    return to_csr(columns.tocsr(), X.dtype)
