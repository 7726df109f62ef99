"""Fixtures for tests that run the command line."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse as sp

from skimpute.cli import main
from tests.helpers import make_small_adata, to_array


@pytest.fixture
def adata(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adata = make_small_adata()
    adata.raw = adata.copy()
    adata.layers["other"], adata.obsm["X_pca"] = to_array(adata.X) * 2, np.eye(150, 3)
    adata.obsp["graph"], adata.uns["note"] = sp.eye(150, format="csc"), {"text": "kept", "n": 3}
    adata.write_h5ad("in.h5ad")
    return adata


@pytest.fixture
def run(capsys):
    def run(line, *arguments):
        status = 0
        try:
            main([*line.split(), *map(str, arguments)])
        except SystemExit as error:
            status = error.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run
