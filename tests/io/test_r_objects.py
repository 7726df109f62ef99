"""R's objects. The files in rds/ are from write_rds_fixtures.R."""

import gzip
import json
from pathlib import Path

import anndata
import numpy as np
import pyarrow as pa
import pytest

import skimpute
from skimpute import plot, read
from tests.helpers import get_reference_path, to_array

pytest.importorskip("rdata")
DIRECTORY = Path(__file__).with_name("rds")
COUNTS = np.arange(48).reshape(8, 6) % 5


@pytest.mark.parametrize(
    "path", [p for p in sorted(DIRECTORY.iterdir()) if p.stem != "list"], ids=lambda p: p.name
)
def test_counts_and_metadata_are_those_of_r(path):
    adata = read(path)
    np.testing.assert_array_equal(to_array(adata.X), COUNTS)
    assert (adata.obs_names[-1], adata.var_names[-1]) == ("cell8", "G6")
    if path.stem not in ("sparse", "dense", "triplets", "data_frame", "workspace"):
        assert adata.obs["donor"].tolist() == ["a", "b"] * 4
        assert list(adata.obs["donor"].cat.categories) == ["a", "b"]
        np.testing.assert_array_equal(adata.obs["age"], [np.nan, *range(2, 9)])


def test_assay_overrides_the_choice():
    for name, assay in {"list": "second", "extra_layer": "RNA/counts.raw"}.items():
        np.testing.assert_array_equal(
            to_array(read(DIRECTORY / f"{name}.rds", assay=assay).X), 2 * COUNTS
        )
    with pytest.raises(ValueError, match=r"several objects: \['first', 'second'\]"):
        read(DIRECTORY / "list.rds")
    with pytest.raises(ValueError, match=r"choose from \['GEX', 'CITE'\]"):
        read(DIRECTORY / "active_antibodies.rds", assay="RNA")


def test_zstd_is_read_and_only_a_cut_file_is_called_damaged(tmp_path):
    data = gzip.decompress((DIRECTORY / "seurat5.rds").read_bytes())
    (tmp_path / "zstd.rds").write_bytes(pa.compress(data, "zstd", asbytes=True))
    np.testing.assert_array_equal(to_array(read(tmp_path / "zstd.rds").X), COUNTS)
    (tmp_path / "cut.rds").write_bytes(data[:200])
    with pytest.raises(ValueError, match="truncated"):
        read(tmp_path / "cut.rds")
    (tmp_path / "a.h5seurat").touch()
    with pytest.raises(ValueError, match=r"LoadH5Seurat.*saveRDS"):
        read(tmp_path / "a.h5seurat")


@pytest.mark.slow
def test_lab_files_give_the_expected_counts():
    directory = get_reference_path("inputs_3")
    for name, case in json.loads((directory / "expected.json").read_text())["cases"].items():
        scope = {"path": directory / name, "skimpute": skimpute, "anndata": anndata, "plot": plot}
        if "total_counts" in case:
            exec(case["call"], scope)
            assert list(scope["adata"].shape) == case["shape"], name
            assert scope["adata"].X.sum() == case["total_counts"], name
        elif "detected_cell_counts" in case:
            exec(case["call"], scope)
            detected = [(ax.collections[0].get_array() > 0).sum() for ax in scope["axes"][0]]
            assert detected == list(case["detected_cell_counts"].values()), name
        elif name.endswith(".rds"):
            with pytest.raises(ValueError, match=case["accepted_errors"][0]):
                exec(case["call"], scope)
