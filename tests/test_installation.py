"""An installed copy runs the main job outside the checkout."""

import os
import shutil
import subprocess
import sys

import anndata
import pytest

from tests.helpers import ROOT, make_small_adata

pytestmark = pytest.mark.examples


def run_python(*arguments, **options):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True, **options)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_copy_imputes_a_file(origin, tmp_path):
    if origin == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("this copy is no git repository")
        requirement = f"git+{ROOT.as_uri()}"
    else:
        ignored = shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info")
        source = shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)
        run_python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
        (requirement,) = tmp_path.glob("*.whl")
    run_python(
        "-m", "pip", "install", "--no-deps", "--target", site := tmp_path / "site", requirement
    )
    make_small_adata().write_h5ad(tmp_path / "in.h5ad")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run_python("-c", "import skimpute; print(skimpute.__file__)", **options).startswith(
        str(site)
    )
    run_python("-m", "skimpute", "impute", "in.h5ad", "-o", "out.h5ad", **options)
    result = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert (result.layers["imputed"] > 0).sum() > result.X.nnz
    assert (site / "skimpute" / "report" / "page.html").exists()
