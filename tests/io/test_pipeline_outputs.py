"""The directories and files of other pipelines."""

import gzip
import io

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse as sp

from skimpute import read
from skimpute.io import configure_writes
from tests.helpers import TRANSFORMS, make_small_counts, to_array

X = make_small_counts(30, 30)[0].astype(int)
CELLS = ["".join(np.random.default_rng(i).choice(list("ACGT"), 16)) for i in range(30)]
GENES, IDS = [f"Sym{j}" for j in range(30)], [f"ENSG{j:011d}" for j in range(30)]
FEATURES = [f"{i}\t{name}\tGene Expression" for i, name in zip(IDS, GENES, strict=True)]


def make_10x(prefix="", matrix=X, **changes):
    files = {"matrix.mtx.gz": matrix.T, "barcodes.tsv.gz": CELLS, "features.tsv.gz": FEATURES}
    return {
        prefix + name: changes.get(name.split(".")[0], content) for name, content in files.items()
    }


def write_files(directory, files):
    for name, content in files.items():
        buffer = io.BytesIO()
        if sp.issparse(content):
            scipy.io.mmwrite(buffer, content, symmetry="general")
        else:
            buffer.write("\n".join([*content, ""]).encode())
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(
            gzip.compress(buffer.getvalue()) if name.lower().endswith(".gz") else buffer.getvalue()
        )
    return directory


def assert_expected(adata):
    assert (list(adata.obs_names), list(adata.var_names)) == (CELLS, GENES)
    np.testing.assert_array_equal(to_array(adata.X), to_array(X))


# The matrix is square, so its shape cannot settle the orientation.
LAYOUTS = {
    "kallisto": {
        f"counts_unfiltered/cells_x_genes.{k}": v
        for k, v in {
            "mtx": X,
            "barcodes.txt": CELLS,
            "genes.txt": IDS,
            "genes.names.txt": GENES,
        }.items()
    },
    "alevin-fry": {
        f"af_quant/alevin/quants_mat{k}": v
        for k, v in {".mtx": X, "_rows.txt": CELLS, "_cols.txt": GENES}.items()
    },
    "alevin-fry USA": {
        "quants_mat.mtx": sp.hstack([X - X.sign(), X.sign(), 0 * X]),
        "quants_mat_rows.txt": CELLS,
        "quants_mat_cols.txt": [name + suffix for suffix in ("", "-U", "-A") for name in GENES],
    },
    "parse": {
        "DGE_filtered/count_matrix.mtx": X,
        "DGE_filtered/cell_metadata.csv": ["bc_wells,sample", *(f"{cell},s1" for cell in CELLS)],
        "DGE_filtered/all_genes.csv": [
            "gene_id,gene_name,genome",
            *(f"{i},{g},hg38" for i, g in zip(IDS, GENES, strict=True)),
        ],
    },
    "starsolo": make_10x("Solo.out/Gene/filtered/")
    | make_10x("Solo.out/Gene/raw/", 2 * X)
    | make_10x("Solo.out/GeneFull/filtered/", 3 * X)
    | make_10x("Solo.out/SJ/raw/", 4 * X),
    "aggr": make_10x("outs/count/filtered_feature_bc_matrix/")
    | make_10x("outs/count/raw_feature_bc_matrix/", 2 * X),
    "multi": make_10x("outs/per_sample_outs/s1/count/sample_filtered_feature_bc_matrix/")
    | make_10x("outs/multi/count/raw_feature_bc_matrix/", 2 * X),
    "long prefix": make_10x("GSM1_filtered_feature_bc_matrix_"),
    "capitals": {name.upper(): content for name, content in make_10x().items()},
    "macOS": make_10x() | {"._matrix.mtx.gz": ["junk"], "._barcodes.tsv.gz": ["junk"]},
    "headers": make_10x(
        barcodes=["barcode", *CELLS],
        features=[
            "id\tname\tchromosome",
            *(f"{i}\t{g}\t1" for i, g in zip(IDS, GENES, strict=True)),
        ],
    ),
    "R's write.csv": make_10x(
        barcodes=['"","x"', *(f'"{i + 1}","{cell}"' for i, cell in enumerate(CELLS))]
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_is_read_with_its_names(tmp_path, layout):
    assert_expected(read(write_files(tmp_path, LAYOUTS[layout])))


def test_several_samples_are_listed_and_each_gets_its_own_names(tmp_path):
    write_files(tmp_path, make_10x("GSM1_") | make_10x("GSM2_", barcodes=CELLS[::-1]))
    with pytest.raises(ValueError, match=r"GSM1_matrix\.mtx\.gz, GSM2_matrix"):
        read(tmp_path)
    assert_expected(read(tmp_path / "GSM1_matrix.mtx.gz"))
    (tmp_path / "GSM1_barcodes.tsv.gz").unlink()
    with pytest.raises(ValueError, match="no barcodes"):
        read(tmp_path / "GSM1_matrix.mtx.gz")


def test_genome_selects_or_is_rejected(tmp_path):
    features = [("GRCh38_" if j < 20 else "mm10___") + line for j, line in enumerate(FEATURES)]
    assert (
        list(read(write_files(tmp_path, make_10x(features=features)), genome="mm10").var_names)
        == GENES[20:]
    )
    with pytest.raises(ValueError, match="no genome 'hg19'; it has GRCh38, mm10"):
        read(tmp_path, genome="hg19")


def test_filtered_directory_keeps_shallow_cells(tmp_path):
    counts = sp.vstack([X] * 5 + [X * 200], format="csr")
    files = make_10x(
        "filtered_feature_bc_matrix/", counts, barcodes=[f"cell{i}" for i in range(180)]
    )
    assert read(write_files(tmp_path, files)).n_obs == 180


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("1 2 1e+05", 1e5),
        ("1 2 2.5", 2.5),
        ("1 2 3 4", None),
        ("1 2 3,5", None),
        ("1 2 1.2.3", None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*numbered from 0")
def test_matrix_market_values_are_exact_or_rejected(tmp_path, line, value):
    (tmp_path / "a.mtx").write_text(
        f"%%MatrixMarket matrix coordinate integer general\n2 2 3\n2 1 1\n2 2 1\n{line}"
    )
    if value is None:
        with pytest.raises(ValueError, match="Line 5: expected 3 number"):
            read(tmp_path / "a.mtx", cells_in="rows")
    else:
        assert read(tmp_path / "a.mtx", cells_in="rows").X[0, 1] == value


def test_loom_and_h5mu(tmp_path):
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"] = to_array(X).T
        file["row_attrs/Gene"] = GENES
        file["col_attrs/CellID"] = CELLS
    adata = read(tmp_path / "a.loom")
    assert_expected(adata)
    with h5py.File(tmp_path / "a.h5mu", "w") as file, configure_writes():
        anndata.io.write_elem(file, "mod", {"prot": adata[:, :2].copy(), "rna": adata})
        anndata.io.write_elem(
            file, "obs", pd.DataFrame({"donor": np.arange(30)[::-1]}, index=CELLS[::-1])
        )
    assert_expected(adata := read(tmp_path / "a.h5mu"))
    assert adata.obs["donor"].tolist() == list(range(30))


def test_seuratdisk_file_is_imputed_from_its_raw_counts(tmp_path, run):
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        anndata.io.write_elem(file, "X", TRANSFORMS["log1p"](X))
        anndata.io.write_elem(file.create_group("raw"), "X", X)
        for name, names in (("obs", CELLS), ("var", GENES)):
            file[f"{name}/_index"], file[f"{name}/features"] = names, names
            file[name].attrs.update(
                {
                    "_index": "_index",
                    "column-order": ["features"],
                    "encoding-type": "dataframe",
                    "encoding-version": "0.1.0",
                }
            )
        file["raw/var/_index"] = GENES
    assert run("impute -o", tmp_path / "out.h5ad", tmp_path / "a.h5ad").status == 0
    result = read(tmp_path / "out.h5ad")
    assert (list(result.raw.var_names), result.uns["imputed"]["layer"]) == (GENES, "raw")


def test_rds_gives_the_export_command(tmp_path):
    (tmp_path / "a.rds").write_bytes(b"")
    with pytest.raises(ValueError, match=r"readRDS.*write10xCounts"):
        read(tmp_path / "a.rds")
