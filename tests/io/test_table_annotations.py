"""Names and annotation in tables, which must not become counts."""

import anndata
import numpy as np
import pandas as pd
import pytest

from skimpute import read
from tests.helpers import to_array

COUNTS = np.random.default_rng(0).poisson(1, (30, 6))
GENES, CELLS = [f"GENE{j}" for j in range(30)], [f"cell{i}" for i in range(6)]


def test_numeric_names_stay_text(tmp_path):
    (tmp_path / "a.csv").write_text("entrez,cell1,cell2\n007,1,0\n7157,2,5\n")
    assert list(read(tmp_path / "a.csv").var_names) == ["007", "7157"]


@pytest.mark.parametrize("name", ["tumor", "Cell class", "malignant(1=no,2=yes)"])
def test_leading_rows_of_codes_go_to_obs(name, tmp_path):
    codes = [1, 2, 2, 1, 1, 2]
    pd.DataFrame([codes, *COUNTS], [name, *GENES], CELLS).to_csv(tmp_path / "a.tsv", sep="\t")
    adata = read(tmp_path / "a.tsv")
    np.testing.assert_array_equal(to_array(adata.X), COUNTS.T)
    assert adata.obs[name].tolist() == codes


def test_barcodes_after_a_column_of_samples_name_the_cells(tmp_path):
    index = pd.MultiIndex.from_arrays([list("aaabbb"), CELLS], names=["sample", "barcode"])
    pd.DataFrame(COUNTS.T, index, GENES).to_csv(tmp_path / "a.csv")
    adata = read(tmp_path / "a.csv")
    assert (list(adata.obs_names), list(adata.obs["sample"])) == (CELLS, list("aaabbb"))
    with (tmp_path / "a.csv").open("a") as file:
        file.write(",".join(["Total", "", *map(str, COUNTS.sum(axis=1))]))
    with pytest.raises(ValueError, match="'Total', is a total"):
        read(tmp_path / "a.csv")


def test_total_row_of_a_long_table_is_rejected(tmp_path):
    lines = [f"{cell},{gene},1" for cell in CELLS for gene in GENES]
    (tmp_path / "a.csv").write_text("\n".join(["cell,gene,count", *lines, "Total,,180"]))
    with pytest.raises(ValueError, match="'Total', is a total"):
        read(tmp_path / "a.csv")


def test_joined_files_can_be_joined_again(tmp_path):
    obs = pd.DataFrame({"sample": "x", "original_sample": "y"}, CELLS)
    for name in "ab":
        anndata.AnnData(COUNTS.T, obs).write_h5ad(tmp_path / f"{name}.h5ad")
    joined = read([tmp_path / "a.h5ad", tmp_path / "b.h5ad"]).obs
    assert joined.iloc[-1].to_dict() == {
        "original_original_sample": "x",
        "original_sample": "y",
        "sample": "b",
    }


def test_antisense_probes_are_no_genes(tmp_path):
    pd.DataFrame(COUNTS, [*GENES[:-1], "antisense_PROKR2"], CELLS).to_csv(tmp_path / "a.csv")
    assert list(read(tmp_path / "a.csv").var_names) == GENES[:-1]
