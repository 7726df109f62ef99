"""Other projects' methods as transformers of counts. Neither is a dependency of skimpute."""

import warnings

import anndata
import numpy as np
from sklearn.preprocessing import normalize


def run_magic(X, solver="exact", n_jobs=-1):
    """Run MAGIC as its tutorial does: on square roots of counts scaled to the median total."""
    return _fit_magic(X, solver, n_jobs)[0]


def _fit_magic(X, solver, n_jobs):
    from magic import MAGIC

    roots = (normalize(X.astype(float), "l1") * np.median(np.asarray(X.sum(axis=1)))).sqrt()
    model = MAGIC(solver=solver, n_jobs=n_jobs, random_state=0, verbose=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return np.asarray(model.fit_transform(roots, genes="all_genes")), model


def compute_magic_counts(X):
    """Return MAGIC's result squared, and three steps of its graph on the linear fractions."""
    seen = X.getnnz(axis=0) > 0
    roots, model = _fit_magic(X[:, seen], "exact", -1)
    default, linear = np.zeros(X.shape, np.float32), normalize(X.astype(float), "l1").toarray()
    default[:, seen] = roots**2
    for _ in range(3):
        linear = model.diff_op @ linear
    return default, np.asarray(linear)


def run_scvi(X):
    """Return scVI's normalised expression, at its defaults."""
    import scvi

    scvi.settings.seed = 0
    adata = anndata.AnnData(X.astype(np.float32))
    scvi.model.SCVI.setup_anndata(adata)
    model = scvi.model.SCVI(adata)
    model.train(enable_progress_bar=False)
    return model.get_normalized_expression(return_numpy=True)
