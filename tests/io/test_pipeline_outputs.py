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
    "flex": make_10x("outs/per_sample_outs/s1/count/sample_filtered_feature_bc_matrix/")
    | {
        "outs/per_sample_outs/s1/count/sample_raw_probe_bc_matrix.h5": [],
        "outs/multi/count/raw_probe_bc_matrix.h5": [],
    },
    "parse with all-sample": make_10x("all-sample/DGE_filtered/")
    | make_10x("s1/DGE_filtered/")
    | make_10x("all-sample/DGE_unfiltered/", 2 * X),
    "kallisto nac": {
        f"counts_unfiltered/cells_x_genes.{suffix}": content
        for suffix, content in {
            "mature.mtx": X - X.sign(),
            "nascent.mtx": X.sign() - (X > 3),
            "ambiguous.mtx": 1 * (X > 3),
            "cell.mtx": 5 * X,
            "barcodes.txt": CELLS,
            "genes.txt": GENES,
        }.items()
    },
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


@pytest.mark.parametrize(
    "name",
    [
        "rescue/",
        "mature/",
        "total/",
        "x/total_",
        "sample/",
        "cell/outs/",
        "filtered_feature_bc_matrix/",
    ],
)
def test_no_sample_is_left_out_for_its_name(tmp_path, name):
    with pytest.raises(ValueError, match="several matrices"):
        read(write_files(tmp_path, make_10x(f"a/{name}") | make_10x("a/control/")) / "a")


def test_samples_are_read_together_with_aligned_genes(tmp_path, run):
    write_files(
        tmp_path,
        make_10x("control/outs/") | make_10x("rescue/outs/", X[:, :0:-1], features=FEATURES[:0:-1]),
    )
    paths = [tmp_path / "control/outs", tmp_path / "rescue/outs"]
    assert run("impute -o", tmp_path / "out.h5ad", *paths).status == 0
    for adata in (read(paths), read(tmp_path / "out.h5ad")):
        assert list(adata.var_names) == GENES
        assert adata.obs["sample"].tolist() == ["control"] * 30 + ["rescue"] * 30
        assert adata.obs_names[30] == f"rescue_{CELLS[0]}"
        np.testing.assert_array_equal(
            to_array(adata.X), np.vstack([to_array(X), to_array(X) * (np.arange(30) > 0)])
        )
    assert adata.uns["imputed"]["batch_key"] == "sample"
    with pytest.raises(ValueError, match="given twice"):
        read([paths[0], paths[0]])
    anndata.AnnData(X).write_h5ad(tmp_path / "numbered.h5ad")
    with pytest.raises(ValueError, match="share too few gene names"):
        read([paths[0], tmp_path / "numbered.h5ad"])


def test_kallisto_prefixes_are_the_samples(tmp_path):
    files = LAYOUTS["kallisto"] | {
        "counts_unfiltered/cells_x_genes.barcodes.prefix.txt": ["AAAC", "AAAG"] * 15
    }
    assert read(write_files(tmp_path, files)).obs["sample"].tolist() == ["AAAC", "AAAG"] * 15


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


def test_loom_and_h5mu(tmp_path, run):
    with h5py.File(tmp_path / "a.loom", "w") as file:
        file["matrix"] = to_array(X).T
        file["row_attrs/Gene"] = GENES
        file["col_attrs/index"], file["layers/spliced"] = CELLS, to_array(X.sign()).T
        file["col_attrs/type"] = np.array([b"&#947;&#948; T &amp; NK"] * 30)
    adata = read(tmp_path / "a.loom")
    assert set(adata.obs["type"]) == {"\u03b3\u03b4 T & NK"}
    assert_expected(adata)
    with h5py.File(tmp_path / "a.h5mu", "w") as file, configure_writes():
        anndata.io.write_elem(file, "mod", {"prot": adata[:, :2].copy(), "rna": adata})
        anndata.io.write_elem(
            file, "obs", pd.DataFrame({"donor": np.arange(30)[::-1]}, index=CELLS[::-1])
        )
    assert_expected(adata := read(tmp_path / "a.h5mu"))
    assert adata.obs["donor"].tolist() == list(range(30))
    for name in ("a.loom", "a.h5mu"):
        assert run("impute --force -o", tmp_path / "out.h5ad", tmp_path / name).status == 0
        assert_expected(adata := read(tmp_path / "out.h5ad"))
        assert (adata.layers["spliced"] != X.sign()).nnz == 0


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
        file["obs/type"], file["obs/__categories/type"] = np.arange(30) % 2, ["T", "B"]
        file["obs"].attrs["column-order"] = ["features", "type"]
    assert run("impute -o", tmp_path / "out.h5ad", tmp_path / "a.h5ad").status == 0
    result = read(tmp_path / "out.h5ad")
    assert (list(result.raw.var_names), result.uns["imputed"]["layer"]) == (GENES, "raw")
    assert result.obs["type"].tolist() == ["T", "B"] * 15


def test_zarr_layer_of_explicit_zeros(tmp_path):
    zeros = X.copy()
    zeros.data[:] = 0
    anndata.AnnData(X, layers={"ambiguous": zeros}).write_zarr(tmp_path / "a.zarr")
    assert read(tmp_path / "a.zarr").layers["ambiguous"].sum() == 0


def test_quoted_line_break_in_a_name(tmp_path):
    (tmp_path / "a.csv").write_text('gene,"cell\n1",cell2\n"ACTB\nactin",3,0\nCD4,1,2\n')
    adata = read(tmp_path / "a.csv", cells_in="columns")
    assert (list(adata.obs_names), list(adata.var_names)) == (
        ["cell\n1", "cell2"],
        ["ACTB\nactin", "CD4"],
    )
