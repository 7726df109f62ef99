"""Cell Ranger and Matrix Market files are read in chunks; the command never holds all of one."""

import gzip
import shutil
import tracemalloc
from types import SimpleNamespace

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scanpy
import scipy.io
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

from skimpute import impute, read
from skimpute.cli import main
from skimpute.io import ReadOptions, _chunked_input, _open, open_anndata
from skimpute.io.formats import _matrix_market_parser
from tests.helpers import assert_close, get_reference_path, make_small_counts, to_array

BANNER = "%%MatrixMarket matrix coordinate integer general\n"


@pytest.fixture(autouse=True, scope="module")
def _use_small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_chunked_input, "_CHUNK_NNZ", 3000)
        patch.setattr(_matrix_market_parser, "_CHUNK_BYTES", 30_000)
        yield


def write_h5(path, X):
    with h5py.File(path, "w") as file:
        group = file.create_group("GRCh38")
        group["data"], group["indices"], group["indptr"] = X.data.astype("i4"), X.indices, X.indptr
        group["shape"], group["barcodes"] = X.shape[::-1], np.arange(X.shape[0]).astype("S")
        group["genes"] = group["gene_names"] = np.arange(X.shape[1]).astype("S")
    return path


def write_mtx(path, X):
    with gzip.open(path, "wb", compresslevel=1) as file:
        scipy.io.mmwrite(file, X.T.astype(int))
    return path


WRITERS = {"counts.h5": write_h5, "matrix.mtx.gz": write_mtx}


@pytest.mark.parametrize("name", ["cellranger_v2.h5", "cellranger_v3.h5"])
def test_chunks_of_an_h5_add_up_to_what_scanpy_reads(name):
    actual = read(get_reference_path("formats", name))
    expected = scanpy.read_10x_h5(get_reference_path("formats", name))
    pd.testing.assert_frame_equal(actual.to_df(), expected.to_df())
    pd.testing.assert_frame_equal(actual.var, expected.var)


@settings(max_examples=15)
@given(
    st.integers(0, 99),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["rows", "columns"]),
    st.integers(1, 80),
)
@pytest.mark.slow
def test_entries_in_any_order_and_chunks_of_any_size(tmp_path_factory, seed, end, cells_in, size):
    rng = np.random.default_rng(seed)
    entries = rng.integers(1, [8, 6, 500], (rng.integers(1, 30), 3))
    lines = [
        BANNER.strip(),
        "% a note",
        f"7 5 {len(entries)}",
        *(" ".join(map(str, e)) for e in entries),
    ]
    path = tmp_path_factory.mktemp("mtx") / "matrix.mtx"
    path.write_bytes((end.join(lines) + end * (seed % 3)).encode())
    expected = np.zeros((7, 5))
    np.add.at(expected, (entries[:, 0] - 1, entries[:, 1] - 1), entries[:, 2])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_matrix_market_parser, "_CHUNK_BYTES", size)
        patch.setattr(_chunked_input, "_CHUNK_NNZ", size // 8 + 1)
        with open_anndata(path, ReadOptions(cells_in=cells_in)) as (adata, _):
            actual = [adata.X.to_memory(), read(path, cells_in=cells_in).X]
    for X in actual:
        np.testing.assert_array_equal(to_array(X), expected if cells_in == "rows" else expected.T)


@pytest.mark.parametrize("container", [np.array, sp.coo_matrix])
@pytest.mark.parametrize("symmetry", ["general", "symmetric"])
def test_other_variants_of_matrix_market_file(tmp_path, container, symmetry):
    values = np.array([[0, 250.1, 3], [250.1, 7, 0], [3, 0, 2**24 + 1]])
    scipy.io.mmwrite(tmp_path / "a.mtx", container(values), symmetry=symmetry)
    np.testing.assert_array_equal(to_array(read(tmp_path / "a.mtx", cells_in="rows").X), values)


@pytest.mark.parametrize(
    ("declared", "last", "message"),
    [
        (20_001, "1 1 many\n", "Line 20004: expected 3 number"),
        (20_002, "1 1\n1 1 1 1\n", "Line 20004: expected 3 number"),
        (20_002, "1 1 1 1\n1 1\n", "Line 20004: expected 3 number"),
        (20_003, "1 1 1 1\n" * 3, "Line 20004: expected 3 number"),
        (20_001, "1 1 1 1 1 1\n", "Line 20004: expected 3 number"),
        (20_002, "1 1 1 1 1 1\n", "Line 20004: expected 3 number"),
        (20_001, "", "Truncated"),
        (9000, "", "Line 9004: Too many lines"),
    ],
)
def test_error_in_a_later_chunk_is_found_at_its_line(tmp_path, declared, last, message):
    (tmp_path / "a.mtx").write_text(
        f"{BANNER}% a note\n2 2 {declared}\n" + "1 2 3\n" * 20_000 + last
    )
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "a.mtx", cells_in="rows")


def test_h5_with_impossible_indices_is_rejected(tmp_path):
    with h5py.File(write_h5(tmp_path / "a.h5", make_small_counts()[0]), "r+") as file:
        file["GRCh38/indices"][-1] = 10**6
    with pytest.raises(ValueError, match="damaged"):
        read(tmp_path / "a.h5")


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("target", ["out.h5ad", "out.zarr"])
@pytest.mark.slow
def test_command_gives_the_values_of_memory(tmp_path, name, target, capsys):
    cells = make_small_counts()[0]
    droplets = sp.csr_matrix(np.random.default_rng(0).poisson(0.02, (1000, cells.shape[1])))
    path = WRITERS[name](tmp_path / name, sp.vstack([cells[:70], droplets, cells[70:]], "csr"))
    main(["impute", str(path), "-o", str(tmp_path / target), "--cells-in", "columns"])
    assert "1,000 of its 1,150 barcodes" in capsys.readouterr().err
    assert {file.name for file in tmp_path.iterdir()} == {name, target}
    out = read(tmp_path / target)
    assert (cells != out.X).nnz == 0
    assert list(out.obs_names[69:71]) == ["69", "1070"]
    assert_close(out.layers["imputed"], impute(anndata.AnnData(cells), copy=True).layers["imputed"])


def measure_open_peak_memory(path, X):
    read(WRITERS[path.name](path.with_name(f"warm_{path.name}"), X[:20]), cells_in="columns")
    WRITERS[path.name](path, X)
    tracemalloc.start()
    try:
        with open_anndata(path, ReadOptions(None, "columns", True)) as (adata, _):
            peak = tracemalloc.get_traced_memory()[1]
            assert adata.X.to_memory().nnz == X.nnz
    finally:
        tracemalloc.stop()
    return peak


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_counts_stay_on_disk(tmp_path, name, monkeypatch):
    monkeypatch.setattr(_chunked_input, "_CHUNK_NNZ", 10_000)
    monkeypatch.setattr(_matrix_market_parser, "_CHUNK_BYTES", 100_000)
    X = sp.csr_matrix(np.ones((600, 1000), np.float32))
    assert measure_open_peak_memory(tmp_path / name, X) < X.data.nbytes


@pytest.mark.slow
def test_chunks_that_span_all_cells_leave_their_indptr_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(_chunked_input, "_CHUNK_NNZ", 40_000)
    monkeypatch.setattr(_matrix_market_parser, "_CHUNK_BYTES", 20_000)
    by_gene = sp.random(20_000, 500, 0.02, "csc", random_state=0, data_rvs=np.ones)
    row_starts = 100 * 20_000 * 8  # The file has over 100 parts.
    assert measure_open_peak_memory(tmp_path / "matrix.mtx.gz", by_gene) < row_starts / 2


def test_too_little_disk_is_reported_before_reading(tmp_path, monkeypatch, capsys):
    path = write_h5(tmp_path / "a.h5", make_small_counts()[0])
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(SystemExit):
        main(["impute", str(path), "-o", str(tmp_path / "out.h5ad")])
    assert "GB of disk" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


def make_wide_counts(n_cells, depth):
    """Counts of so many genes that the dense result is far larger than the file."""
    counts = np.random.default_rng(0).poisson(depth / 1000, (n_cells, 1000))
    return sp.hstack([sp.csr_matrix(counts), sp.csr_matrix((n_cells, 4000))], "csr")


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("method", [[], ["--method", "stacking"]])
def test_dense_result_is_rejected_before_the_rewrite(tmp_path, name, method, monkeypatch, capsys):
    path = WRITERS[name](tmp_path / name, make_wide_counts(600, 300))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**7))
    monkeypatch.setattr(
        _open, "_convert_to_h5ad", lambda *_: pytest.fail("the entire file was read")
    )
    with pytest.raises(SystemExit):
        main(["impute", str(path), "-o", str(tmp_path / "o.h5ad"), "--cells-in=columns", *method])
    message = capsys.readouterr().err
    assert "600 cells and 5,000 genes needs" in message
    assert "--genes" in message
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("order", ["cells first", "droplets first", "mixed"])
@pytest.mark.slow
def test_droplets_do_not_count_towards_the_size_of_a_result(tmp_path, name, order, monkeypatch):
    X = sp.vstack([make_wide_counts(100, 800), make_wide_counts(3000, 20)], "csr")
    rows = {"cells first": np.arange(3100), "droplets first": np.arange(3100)[::-1]}
    X = X[rows.get(order, np.random.default_rng(0).permutation(3100))]
    path, out = WRITERS[name](tmp_path / name, X), tmp_path / "o.h5ad"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**7))
    main(["impute", str(path), "-o", str(out), "--cells-in=columns", "--method=stacking"])
    assert read(out).layers["imputed"].shape == (100, 5000)


@pytest.mark.slow
def test_few_genes_of_a_result_too_large_do_fit(tmp_path, monkeypatch):
    path, out = write_h5(tmp_path / "a.h5", make_wide_counts(600, 300)), tmp_path / "o.h5ad"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**7))
    main(["impute", str(path), "-o", str(out), "--genes", "3,4"])
    assert read(out).obsm["imputed"].shape == (600, 2)
