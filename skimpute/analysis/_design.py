"""How skimpute reads the design of a study."""

import anndata
import pandas as pd

from skimpute.analysis._inputs import open_source
from skimpute.batches import DERIVED_ROLE


def describe_design(adata: anndata.AnnData) -> pd.DataFrame:
    """Return the role that skimpute gives to each column of ``obs``, and the reason.

    `skimpute.impute` keeps the differences between the values of a sample, of an attribute of a
    sample and of a treatment of single cells. It ignores a column that is derived from the counts,
    such as a clustering. `find_differential_genes` finds its replicates among the samples.

    Returns
    -------
    DataFrame
        One row for each column of ``obs``, with ``role`` and ``reason``. The roles are
        ``"sample"``, ``"attribute of a sample"``, ``"treatment of single cells"``,
        ``"derived from the counts"`` and ``"unused"``.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).poisson(1, (120, 50))
    >>> obs = {"ind": np.arange(120) % 6, "sex": np.arange(120) % 2, "positive": X[:, 0] > 0}
    >>> describe_design(anndata.AnnData(X, obs))["role"].tolist()
    ['sample', 'attribute of a sample', 'derived from the counts']
    """
    source = open_source(adata)
    rows = {name: (c.role, c.reason) for name, c in source.infer_design().columns.items()}
    result = DERIVED_ROLE, "is a result of skimpute"
    return pd.DataFrame(
        [rows.get(str(name), result) for name in source.obs], source.obs.columns, ["role", "reason"]
    )
