"""Damaged and oversized input is an error, never a crash or a wrong result."""

from pathlib import Path

import h5py
import pytest
import scipy.sparse as sp

from skimpute import TsImputer, impute, read
from skimpute.utils import get_available_memory, memory


@pytest.mark.parametrize("container", [sp.csr_matrix, sp.csc_matrix])
@pytest.mark.parametrize(
    ("array", "value"), [("indices", 10**8), ("indices", -5), ("indptr", 10**8)]
)
def test_invalid_sparse_structure(adata, run, container, array, value):
    adata.X = container(adata.X)
    adata.write_h5ad("in.h5ad")
    with h5py.File("in.h5ad", "r+") as file:
        file["X"][array][50] = getattr(adata.X, array)[50] = value
    assert "damaged" in run("impute in.h5ad -o out.h5ad").err
    for call in (lambda: read("in.h5ad"), lambda: impute(adata), lambda: TsImputer().fit(adata.X)):
        with pytest.raises(ValueError, match="damaged"):
            call()


@pytest.mark.parametrize("array", ["indices", "data"])
def test_missing_zarr_chunk(adata, run, array):
    adata.write_zarr("in.zarr")
    next(path for path in Path("in.zarr/X", array).rglob("0") if path.is_file()).unlink()
    assert "is missing" in run("impute in.zarr -o out.h5ad").err
    with pytest.raises(ValueError, match="is missing"):
        read("in.zarr")


def test_transposed_anndata(adata):
    adata.obs_names = [f"{'ACGT' * 4}-{i}" for i in range(150)]
    with pytest.raises(ValueError, match="transposed"):
        impute(adata.T)


def test_tiny_file_with_a_huge_shape(adata, run):
    Path("a.mtx").write_text(
        "%%MatrixMarket matrix coordinate integer general\n30000 90000000 1\n1 1 1\n"
    )
    with h5py.File("in.h5ad", "r+") as file:
        del file["X"]
        file.create_dataset("X", (90_000_000, 30_000), "f4", chunks=(10, 10))
    for name in ("a.mtx", "in.h5ad"):
        assert "90,000,000" in run(f"impute {name} -o out.h5ad --cells-in columns").err
        with pytest.raises(ValueError, match="90,000,000"):
            read(name, cells_in="columns")


@pytest.mark.parametrize(
    ("line", "directory", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current")),
        ("4:memory:/job", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes")),
    ],
)
def test_available_memory_follows_the_cgroup(tmp_path, monkeypatch, line, directory, files):
    (tmp_path / directory).mkdir(parents=True)
    for name, value in zip(files, (5000, 1000), strict=True):
        (tmp_path / directory / name).write_text(f"{value}\n")
    (tmp_path / "cgroup").write_text(line)
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    assert get_available_memory() == 4000
