"""The command line."""

import errno
import os
import re
import resource
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import anndata
import h5py
import numba
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.sparse as sp

import skimpute
from skimpute.adapters import METHODS
from skimpute.core import FittedModel
from skimpute.datasets import make_counts
from skimpute.io._store import append_chunk
from skimpute.utils import compile_kernel
from tests.helpers import assert_close, get_reference_path, list_files, to_array


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(FittedModel, "chunk_size", 32)


@pytest.fixture
def _enable_sigint():
    """A job that was started in the background ignores SIGINT, and under nohup SIGHUP."""
    previous = {
        number: signal.signal(number, signal.default_int_handler)
        for number in (signal.SIGINT, signal.SIGHUP)
    }
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("source", "target"), [(a, b) for a in ("h5ad", "zarr") for b in ("h5ad", "zarr")]
)
@pytest.mark.slow
def test_streamed_equals_in_memory_and_the_rest_is_kept(
    adata, run, method, source, target, monkeypatch
):
    expected = skimpute.impute(adata, METHODS[method](max_cells=100, random_state=3), copy=True)
    use_small_chunks(monkeypatch)
    adata.write_zarr("in.zarr")
    result = run(
        f"impute in.{source} -o out.{target} --method {method} --seed 3 --set max_cells=100"
    )
    assert result.status == 0, result.err
    assert "Imputing: 100%" in result.err
    assert ("re-estimated" if method == "stacking" else "Filled") in result.out
    out = skimpute.read(f"out.{target}")
    assert_close(out.layers["imputed"], expected.layers["imputed"])
    pd.testing.assert_frame_equal(out.obs, expected.obs)
    pd.testing.assert_frame_equal(out.var, expected.var)
    for get in (
        lambda a: a.X,
        lambda a: a.raw.X,
        lambda a: a.layers["other"],
        lambda a: a.obsp["graph"],
        lambda a: a.obsm["X_pca"],
    ):
        np.testing.assert_array_equal(to_array(get(out)), to_array(get(adata)))
    assert out.uns["note"] == adata.uns["note"]


@pytest.mark.parametrize("method", ["tsimpute", "stacking"])
@pytest.mark.parametrize("target", ["directory", "out.csv", "out.tsv.gz"])
@pytest.mark.slow
def test_outputs_for_seurat(adata, run, method, target, monkeypatch):
    use_small_chunks(monkeypatch)
    result = run(f"impute in.h5ad -o {target} --method {method} --quiet")
    assert (result.status, result.out, result.err) == (0, "", "")
    expected = skimpute.impute(adata, method, copy=True).to_df("imputed")
    if target == "directory":
        actual = scanpy.read_10x_mtx(target).to_df()
    else:
        actual = pd.read_csv(target, sep="\t" if "tsv" in target else ",", index_col=0).T
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, check_names=False, rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    "name",
    [
        "cellranger_v3.h5",
        "geo_genes_by_cells.csv.gz",
        "cellranger_v2_mtx",
        "cellranger_v3_antibody_mtx",
    ],
)
@pytest.mark.slow
def test_reference_files(adata, run, method, name):
    assert (
        run(f"impute -o out.h5ad --method {method}", get_reference_path("formats", name)).status
        == 0
    )
    out = scanpy.read_h5ad("out.h5ad")
    counts = to_array(skimpute.read(get_reference_path("formats", name), gex_only=False).X)
    np.testing.assert_array_equal(to_array(out.X), counts)
    kept = (counts > 0) & (method != "stacking") | ~out.var["imputed"].to_numpy()
    np.testing.assert_array_equal(to_array(out.layers["imputed"])[kept], counts[kept])


def test_options_reach_the_estimator(adata, run, tmp_path):
    (tmp_path / "genes.txt").write_bytes(b"\xef\xbb\xbfgene7\r\n\r\ngene3\r\n")
    result = run(
        "impute in.h5ad -o a.h5ad --genes genes.txt --extra-genes gene1,gene2 --layer raw --jobs 1"
    )
    assert "Using stacking" in result.err
    assert list(anndata.read_h5ad("a.h5ad").obsm["imputed"]) == ["gene7", "gene3", "gene1", "gene2"]
    run(
        "impute in.h5ad -o b.h5ad --method cpari --device cpu --batch-key batch "
        "--extra-genes gene0 --set n_top_genes=50 "
        "--set partitioner__n_top_genes=30 --set partitioner=JaccardPartitioner"
    )
    out = anndata.read_h5ad("b.h5ad")
    assert "JaccardPartitioner(n_top_genes=30)" in out.uns["imputed"]["params"]
    assert "device='cpu'" in out.uns["imputed"]["params"]
    assert out.var["imputed"]["gene0"]
    assert out.var["imputed"].sum() <= 51


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("impute nope.h5ad -o out.h5ad", "nope.h5ad does not exist"),
        ("impute in.h5ad", "Missing option '--output'"),
        ("impute in.h5ad -o nowhere/out.h5ad", "directory nowhere does not exist"),
        ("impute in.h5ad -o in.h5ad", "is the input"),
        ("impute in.h5ad -o . --force", "directory with other contents"),
        ("impute in.h5ad -o out.loom", "Cannot write .loom"),
        ("impute in.h5ad -o out.h5ad --method magic", "'magic' is not one of"),
        ("impute in.h5ad -o out.h5ad --layer counts", "available layers"),
        ("impute in.h5ad -o out.h5ad --key-added other", "already has a field 'other'"),
        ("impute in.h5ad -o out.h5ad --genes Gene1", "did you mean 'gene1'"),
        ("impute in.h5ad -o out.h5ad --method cpari --genes gene1", "--extra-genes"),
        (
            "impute in.h5ad -o out.h5ad --method tsimpute --set smoother__pwer=1",
            "did you mean smoother__power",
        ),
        ("impute in.h5ad -o out.h5ad --set max_cells=many", "max_cells='many'"),
        ("impute in.h5ad -o out.h5ad --scheduler localhost:1", "needs .zarr"),
        ("compare in.h5ad --labels kind", "'kind' not found"),
    ],
)
def test_user_error_prints_one_line(adata, run, line, message):
    result = run(f"{line} --quiet")
    assert result.status != 0
    assert message in result.err
    assert result.err.count("\n") == 1
    assert list_files() == ["in.h5ad"]


def test_unwritable_directory_is_reported_first(adata, run, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert run("impute in.h5ad -o out.h5ad").err.startswith(
        "skimpute: error: No permission to write"
    )


@pytest.mark.slow
def test_force_replaces_even_the_input(adata, run):
    assert run("impute in.h5ad -o in.h5ad --force").status == 0
    assert (anndata.read_h5ad("in.h5ad").X != adata.X).nnz == 0
    assert [
        run(f"impute in.h5ad -o out.zarr {more}").status for more in ("", "--force", "", "--force")
    ] == [1, 0, 1, 0]
    assert list_files() == ["in.h5ad", "out.zarr"]


@pytest.mark.parametrize("target", ["out.h5ad", "out.zarr", "directory", "out.csv"])
@pytest.mark.usefixtures("_enable_sigint")
@pytest.mark.parametrize("failure", ["SIGINT", "SIGTERM", "SIGHUP", "disk"])
@pytest.mark.slow
def test_failure_in_mid_write_leaves_the_earlier_output(
    adata, run, tmp_path, monkeypatch, target, failure
):
    def read_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    run(f"impute in.h5ad -o {target}")
    before, transform_chunk, calls = read_files(), FittedModel.transform_chunk, []

    def raise_disk_error(*arguments):
        calls.append(1)
        if len(calls) == 4 and failure == "disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        if len(calls) == 4:
            os.kill(os.getpid(), getattr(signal, failure))
        return transform_chunk(*arguments)

    use_small_chunks(monkeypatch)
    monkeypatch.setattr(FittedModel, "transform_chunk", raise_disk_error)
    result = run(f"impute in.h5ad -o {target} --seed 1 --force --quiet --jobs 1")
    assert result.status == (1 if failure == "disk" else 130)
    assert "nothing was written" in result.err
    assert read_files() == before
    assert list_files() == sorted(["in.h5ad", target])


@pytest.mark.slow
def test_real_write_error_in_hdf5(adata):
    limit = os.path.getsize("in.h5ad") + 20_000
    done = subprocess.run(
        [sys.executable, "-B", "-m", "skimpute", "impute", "in.h5ad", "-o", "out.h5ad", "--quiet"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.startswith("skimpute: error: cannot write")
    assert done.stderr.count("\n") == 1
    assert list_files() == ["in.h5ad"]


def test_dense_result_too_large_for_the_disk(adata, run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    result = run("impute in.h5ad -o out.h5ad --method stacking")
    assert "150 cells and 240 genes needs" in result.err
    assert "--genes" in result.err
    assert "Fitting" not in result.err


def test_append_passes_two_billion_stored_values(tmp_path):
    """HDF5 stores only the chunks that are written, so the file stays small."""
    n_cells, n_genes = 2**16, 2**15
    row = sp.csr_matrix(np.arange(1, n_genes + 1, dtype=np.float32))
    with h5py.File(tmp_path / "big.h5", "w") as file:
        append_chunk(file, "X", row)
        element = file["X"]
        for name in ("data", "indices"):
            element[name].resize((n_cells * n_genes,))
        element["indptr"].resize((n_cells + 1,))
        element["indptr"][:] = np.arange(n_cells + 1) * n_genes
        element.attrs["shape"] = (n_cells, n_genes)
        append_chunk(file, "X", row)
        assert element["indptr"][-1] > 2**31
        last = anndata.io.sparse_dataset(element)[n_cells : n_cells + 1]
    np.testing.assert_array_equal(last.toarray(), row.toarray())


@pytest.mark.parametrize(
    "target", ["skimpute.io._open.open_backed", "skimpute.cli._impute.plan_fit"]
)
def test_internal_type_error_is_reported_as_a_bug(adata, run, monkeypatch, target):
    monkeypatch.setattr(target, lambda *_: len(5))
    result = run("impute in.h5ad -o out.h5ad --quiet")
    assert result.status == 70
    assert "bug in skimpute" in result.err
    assert result.err.count("\n") == 1
    assert "Traceback (most recent" in run("impute in.h5ad -o out.h5ad --traceback").err


@pytest.mark.parametrize(
    "name", ["v1_cpari_batches.h5ad", "v1_stacking.zarr", "v1_stacking_genes.h5ad"]
)
@pytest.mark.slow
def test_version_1_results_open_and_can_be_imputed_again(adata, run, name):
    path = get_reference_path("stored", name)
    stored = skimpute.read(path)
    assert run("impute -o out.h5ad --key-added again", path).status == 0
    for result in (
        skimpute.read("out.h5ad"),
        skimpute.impute(stored, key_added="again", copy=True),
    ):
        assert "again" in result.layers
        assert_close(*({**a.layers, **a.obsm}["imputed"] for a in (result, stored)))
        pd.testing.assert_frame_equal(result.obs[list(stored.obs)], stored.obs)
        np.testing.assert_equal(result.uns["imputed"], stored.uns["imputed"])
    assert skimpute.impute(stored, copy=True).uns["imputed"]["version"] == skimpute.__version__


@pytest.mark.slow
def test_demo_can_be_rerun_but_replaces_no_other_file(adata, run, tmp_path):
    before, after = map(float, run("demo").out.splitlines()[1].split()[-2:])
    assert after > before + 0.2
    assert run("demo").status == 0
    (tmp_path / "skimpute-demo.png").write_text("mine")
    assert "exists" in run("demo").err


def test_compilation_is_announced(capsys):
    import numba

    from skimpute.cli._console import open_console

    with open_console(quiet=False):
        numba.njit(lambda: 1)()
    assert "Waiting for numba" in capsys.readouterr().err


def test_version(run):
    assert run("--version").out == f"skimpute {skimpute.__version__}\n"


@pytest.mark.slow
def test_extra_layers_and_batches_are_streamed(adata, run, monkeypatch):
    adata.obs["treatment"] = np.arange(150) < 70
    adata.X = sp.csr_matrix(
        adata.X.multiply(1 + 3 * np.outer(adata.obs["treatment"], np.arange(240) < 10))
    )
    adata.write_h5ad("in.h5ad")
    expected = skimpute.impute(
        adata, batch_key=["batch", "treatment"], extra_layers=["std", "sample", "log1p"], copy=True
    )
    use_small_chunks(monkeypatch)
    assert (
        run(
            "impute in.h5ad -o out.zarr --batch-key batch,treatment --extra-layers std,sample,log1p"
        ).status
        == 0
    )
    result = skimpute.read("out.zarr")
    for name in ("imputed", "imputed_std", "imputed_sample", "imputed_log1p"):
        assert_close(result.layers[name], expected.layers[name])


def test_no_gain_is_shown_under_quiet(adata, run):
    anndata.AnnData(
        make_counts(200, 300, setting="unstructured", random_state=0).counts
    ).write_h5ad("in.h5ad")
    assert "Warning: No gain" in run("impute in.h5ad -o out.h5ad --quiet").err


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_tune_prints_options_that_impute_accepts(adata, run, method):
    lines = run(f"tune in.h5ad --method {method}").out.splitlines()
    assert any("no imputation" in line for line in lines[:-1])
    options = re.search(r"--set.*=\S+", next(line for line in lines if "--set" in line))[0]
    assert any(
        line.startswith(("A tie: ", "No valid setting beats", f"Best: --method {method} --set"))
        for line in lines[-2:]
    )
    assert run(f"impute in.h5ad -o out.h5ad --method {method} {options}").status == 0


def test_kernels_compile_without_a_writable_cache(monkeypatch):
    from numba.core import caching

    locators = [c for c in caching.CacheImpl._locator_classes if "UserProvided" in c.__name__]
    monkeypatch.setattr(caching.CacheImpl, "_locator_classes", locators)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("NUMBA_CACHE_DIR", "")
    assert compile_kernel()(lambda value: value + 1)(1) == 2


@pytest.mark.slow
def test_differential_writes_the_table_of_the_function(adata, run):
    adata.obs["dose"] = np.arange(adata.n_obs) % 2
    adata.write_h5ad("in.h5ad")
    result = run(
        "differential in.h5ad -o genes.csv --column dose --test 1 --reference 0 --replicate none"
    )
    assert result.status == 0
    with pytest.warns(UserWarning, match="no replicates"):
        expected = skimpute.analysis.find_differential_genes(adata, "dose", 1, 0, replicate=None)
    np.testing.assert_allclose(pd.read_csv("genes.csv")["pvalue"], expected["pvalue"], rtol=1e-6)


@pytest.mark.slow
def test_quiet_keeps_warnings_and_each_verdict_is_printed_once(adata, run):
    result = run("impute in.h5ad -o out.h5ad")
    assert (result.out + result.err).count("Held-out molecules") == 1
    assert run("fit in.h5ad -o a.skimpute").status == 0
    result = run("impute in.h5ad -o out.h5ad --model a.skimpute --force --quiet")
    assert result.err.count("with the reference") == 1
