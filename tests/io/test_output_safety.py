"""Nothing that exists is lost, and what can stop a write is found before the fit."""

import inspect
import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest

from skimpute import StackingDenoiser, read
from skimpute._anndata import check_result_size
from skimpute.io import configure_writes, write_atomically
from skimpute.utils import to_csr


@pytest.mark.parametrize("name", ["out.h5ad", "out.zarr"])
def test_path_that_appears_during_the_run_survives(tmp_path, name):
    def write():
        with write_atomically(tmp_path / name) as temporary_path:
            temporary_path.write_text("result")
            intruder.parent.mkdir(exist_ok=True)
            intruder.write_text("mine")

    intruder = tmp_path / name / "file" if name.endswith("zarr") else tmp_path / name
    with pytest.raises(FileExistsError, match="was kept"):
        write()
    assert intruder.read_text() == "mine"
    assert [path.read_text() for path in tmp_path.glob(f"*-{name}")] == ["result"]


def test_replaced_file_keeps_its_permissions_and_stale_directories_are_reported(adata, run):
    Path("out.h5ad").touch(0o600)
    Path(".skimpute-abc").mkdir()
    result = run("impute in.h5ad -o out.h5ad --force --quiet")
    assert stat.S_IMODE(os.stat("out.h5ad").st_mode) == 0o600
    assert ".skimpute-abc is a temporary directory" in result.err


def test_output_inside_the_input_store_is_rejected(adata, run):
    adata.write_zarr("in.zarr")
    assert "inside the input store" in run("impute in.zarr -o in.zarr/layers/out.zarr").err


@pytest.mark.filterwarnings("ignore")
def test_unwritable_column_name_is_found_before_the_fit(adata, run):
    with h5py.File("in.h5ad", "r+") as file:
        anndata.io.write_elem(file["obs"].create_group("CD4"), "CD8", np.arange(150))
        file["obs"].attrs["column-order"] = ["CD4/CD8"]
    result = run("impute in.h5ad -o out.zarr")
    assert "'CD4/CD8' has a '/'" in result.err
    assert "Fitting" not in result.err


def test_size_depends_on_the_format(tmp_path, monkeypatch):
    sample, denoiser = to_csr(np.ones((5, 1000))), StackingDenoiser()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=6e6))
    check_result_size(denoiser, (1000, 1000), sample, 1, 0, tmp_path / "out.h5ad")
    for name in ("out.csv", "out"):
        with pytest.raises(OSError, match="needs about"):
            check_result_size(denoiser, (1000, 1000), sample, 1, 0, tmp_path / name)
    with pytest.raises(ValueError, match="Read10X"):
        check_result_size(denoiser, (3_000_000, 1000), sample, 1, 0, tmp_path / "out")


def test_formula_names_stay_text_and_are_read_back(adata, run):
    names = ["=1+1", "'=x", "-2", "@a", "#b", 'c,"d"', "'e"]
    adata.var_names = [*names, *adata.var_names[7:]]
    adata.obs_names = [*names, *adata.obs_names[7:]]
    adata.write_h5ad("in.h5ad")
    assert run("impute in.h5ad -o a.tsv.csv --method tsimpute").status == 0
    frame, result = pd.read_csv("a.tsv.csv", index_col=0), read("a.tsv.csv")
    assert not any(name[0] in "=+-@" for name in [*frame.index, *frame.columns])
    assert list(result.var_names[:7]) == list(result.obs_names[:7]) == names


def test_10x_output_has_the_standard_feature_type(adata, run):
    adata.var["feature_types"] = np.resize(["GEX", None], 240)
    adata.write_h5ad("in.h5ad")
    assert run("impute in.h5ad -o out").status == 0
    assert set(pd.read_csv("out/features.tsv.gz", sep="\t", header=None)[2]) == {"Gene Expression"}


def test_nullable_strings_are_written(adata, run):
    adata.obs["note"] = pd.array([f"n{i}" for i in range(150)], dtype="string")
    with configure_writes():
        adata.write_h5ad("in.h5ad")
    assert run("impute in.h5ad -o out.zarr").status == 0
    assert read("out.zarr").obs["note"].tolist() == adata.obs["note"].tolist()


@pytest.mark.skipif(
    "compat" not in inspect.signature(anndata.io.write_elem).parameters, reason="needs anndata 0.14"
)
def test_indexed_mappings_get_a_visible_layer(adata, run):
    adata.write_h5ad("in.h5ad", compat="0.14")
    assert run("impute in.h5ad -o out.h5ad").status == 0
    assert {"imputed", "other"} <= set(anndata.read_h5ad("out.h5ad").layers)
