"""Other projects' methods as transformers of counts. None is a dependency of skimpute.

SAVER and ALRA are R packages for the ``Rscript`` on the PATH, ``Sanity`` is a program on the PATH,
and kNN-smoothing's ``knn_smooth.py`` is a module on the PYTHONPATH.
"""

import contextlib
import importlib.util
import io
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from sklearn.preprocessing import normalize

#: The last input and its results, since MAGIC's two forms share one graph.
_LAST_MAGIC = []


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
    if not _LAST_MAGIC or _LAST_MAGIC[0] is not X:
        seen = X.getnnz(axis=0) > 0
        roots, model = _fit_magic(X[:, seen], "exact", 1)
        default, operator = np.zeros(X.shape, np.float32), model.diff_op.toarray()
        default[:, seen] = roots**2
        steps = np.linalg.matrix_power(operator.astype(np.float32), 3)
        _LAST_MAGIC[:] = X, (default, np.asarray(steps @ normalize(X.astype(np.float32), "l1")))
    return _LAST_MAGIC[1]


def run_scvi(X):
    """Return scVI's normalised expression, at its defaults."""
    import scvi

    scvi.settings.seed = 0
    adata = anndata.AnnData(X.astype(np.float32))
    scvi.model.SCVI.setup_anndata(adata)
    model = scvi.model.SCVI(adata)
    model.train(enable_progress_bar=False)
    return model.get_normalized_expression(return_numpy=True)


def _run_program(X, build_command, result_name):
    """Write ``X`` as a genes x cells table, run a command, and read its table of the same form."""
    with tempfile.TemporaryDirectory() as directory:
        table = (
            pd.DataFrame(X.T.toarray().astype(int)).add_prefix("cell").rename(index="gene{}".format)
        )
        table.rename_axis("gene").to_csv(source := Path(directory, "counts.tsv"), sep="\t")
        subprocess.run(build_command(str(source)), cwd=directory, check=True, capture_output=True)
        return (
            pd.read_csv(Path(directory, result_name), sep="\t", index_col=0)
            .reindex(table.index)
            .to_numpy()
            .T
        )


def _run_r(X, expression):
    script = (
        "set.seed(0); x <- as.matrix(read.delim(commandArgs(TRUE), row.names = 1)); "
        f"y <- {expression}; dimnames(y) <- dimnames(x); "
        "write.table(y, 'out.tsv', sep = intToUtf8(9))"
    )
    return _run_program(X, lambda source: ["Rscript", "-e", script, source], "out.tsv")


def run_saver(X):
    return _run_r(X, "SAVER::saver(x, estimates.only = TRUE)")


def run_alra(X):
    return np.expm1(_run_r(X, "t(ALRA::alra(ALRA::normalize_data(t(x)))[[3]])"))


def run_sanity(X):
    logs = _run_program(
        X, lambda source: ["Sanity", "-f", source, "-n", "1"], "log_transcription_quotients.txt"
    )
    return np.nan_to_num(np.exp(logs))


def run_knn_smoothing(X):
    from knn_smooth import knn_smoothing

    with contextlib.redirect_stdout(io.StringIO()):
        return knn_smoothing(X.T.toarray().astype(float), k=32).T


def _has_r_package(name):
    command = ["Rscript", "-e", f"library({name})"]
    return shutil.which("Rscript") and not subprocess.run(command, capture_output=True).returncode


def find_installed_peers():
    """Return each peer that can run here, as a function from counts to a multiple of fractions."""
    has_magic = importlib.util.find_spec("magic")
    peers = {
        "SAVER": (_has_r_package("SAVER"), run_saver),
        "Sanity": (shutil.which("Sanity"), run_sanity),
        "ALRA": (_has_r_package("ALRA"), run_alra),
        "kNN-smoothing": (importlib.util.find_spec("knn_smooth"), run_knn_smoothing),
        "MAGIC": (has_magic, lambda X: compute_magic_counts(X)[0]),
        "MAGIC, linear": (has_magic, lambda X: compute_magic_counts(X)[1]),
        "scVI": (importlib.util.find_spec("scvi"), run_scvi),
    }
    return {name: function for name, (is_installed, function) in peers.items() if is_installed}
