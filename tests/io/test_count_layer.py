"""Which matrix holds the counts, and which features are genes."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import example, given, settings
from hypothesis import strategies as st

from skimpute import fit, impute, read, save_model
from skimpute._anndata import AnnDataSource
from skimpute.datasets import make_counts
from skimpute.io import get_gene_indices
from tests.helpers import (
    TRANSFORMS,
    get_reference_path,
    make_small_adata,
    make_small_counts,
    to_array,
)

X = make_small_counts(120)[0]


def scale_genes(X):
    return sp.csr_matrix(to_array(X) / (to_array(X).std(axis=0) + 1e-9))


def correct_depth(X):
    return sp.csr_matrix(np.rint(to_array(X) * 500 / np.asarray(X.sum(axis=1))))


RECOVERABLE = TRANSFORMS | {"raw": lambda X: X}
LOSSY = {
    "scaled": scale_genes,
    "scaled logs": lambda X: scale_genes(TRANSFORMS["log1p"](X)),
    "centred": lambda X: sp.csr_matrix(to_array(X) - to_array(X).mean(axis=0)),
    "log of TPM": lambda X: TRANSFORMS["log1p"](X.multiply(np.linspace(0.5, 2, 240)).tocsr()),
    "denoised": lambda X: sp.csr_matrix(impute(anndata.AnnData(X), copy=True).layers["imputed"]),
}


def read_counts(adata):
    return to_array(AnnDataSource(adata).gene_matrix.read(slice(0, adata.n_obs)))


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore:No gain")
@settings(max_examples=80)
@example(["scaled", "scaled", "denoised"], None, False)
@given(
    st.lists(st.sampled_from([*RECOVERABLE, *LOSSY]), min_size=1, max_size=3),
    st.sampled_from([None, "counts", "UMIs", ".raw"]),
    st.booleans(),
)
def test_result_is_that_of_the_raw_counts_or_the_input_is_rejected(
    transforms, location, is_interleaved
):
    batch = (
        np.arange(120) % len(transforms)
        if is_interleaved
        else np.arange(120) * len(transforms) // 120
    )
    values = np.zeros(X.shape, np.float32)
    for code, name in enumerate(transforms):
        values[batch == code] = to_array((RECOVERABLE | LOSSY)[name](X[batch == code]))
    adata = anndata.AnnData(sp.csr_matrix(values), {"study": batch.astype(str)})
    if location == ".raw":
        adata.raw = anndata.AnnData(X)
    elif location:
        adata.layers[location] = X
    if location or set(transforms) <= set(RECOVERABLE):
        np.testing.assert_array_equal(read_counts(adata), to_array(X))
    else:
        with pytest.raises(ValueError, match="raw counts are needed"):
            read_counts(adata)


def test_unrecoverable_batch_is_named():
    adata = anndata.AnnData(
        sp.vstack([X, LOSSY["log of TPM"](X)], format="csr"), {"study": np.repeat(["a", "b"], 120)}
    )
    with pytest.raises(ValueError, match="whose 'study' is 'b'"):
        impute(adata)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("is_minority_raw", [True, False])
def test_rows_between_the_inspected_ones_are_recovered(transform, is_minority_raw):
    counts = sp.vstack([X] * 40, format="csr")
    is_raw = (np.arange(4800) == 2) == is_minority_raw
    values = np.where(is_raw[:, None], to_array(counts), to_array(TRANSFORMS[transform](counts)))
    np.testing.assert_array_equal(
        read_counts(anndata.AnnData(sp.csr_matrix(values))), to_array(counts)
    )


def test_stored_counts_beat_corrected_depths_but_not_removed_ambient_rna(caplog):
    adata = anndata.AnnData(correct_depth(X), layers={"counts": X})
    np.testing.assert_array_equal(read_counts(adata), to_array(X))
    assert "using layer 'counts'; X holds other values" in caplog.text
    adata.X = X - (X > 5)
    np.testing.assert_array_equal(read_counts(adata), to_array(adata.X))
    adata = anndata.AnnData(
        correct_depth(X), {"nCount_SCT": to_array(correct_depth(X)).sum(axis=1)}
    )
    with pytest.raises(ValueError, match="SCTransform"):
        read_counts(adata)


@pytest.mark.parametrize("method", ["stacking", "cpari"])
def test_own_result_in_x_is_not_taken_for_counts(method):
    adata = impute(make_small_adata(), method, copy=True)
    counts, adata.X = adata.X, adata.layers["imputed"]
    with pytest.raises(ValueError, match=r"X (is a copy of the result|looks imputed)"):
        impute(adata)
    adata.layers["counts"] = counts
    np.testing.assert_array_equal(read_counts(adata), to_array(counts))


def test_filtered_genes_and_numbered_genes_come_from_raw(caplog):
    adata = make_small_adata(120)
    adata.raw, adata.X = adata.copy(), X.multiply(np.arange(240) > 20).tocsr()
    np.testing.assert_array_equal(read_counts(adata), to_array(X))
    scaled = anndata.AnnData(LOSSY["centred"](X)[:, 5:50], var=adata.var[5:50])
    scaled.raw = anndata.AnnData(X, var={"features": list(adata.var_names)})
    np.testing.assert_array_equal(read_counts(scaled), to_array(X)[:, 5:50])
    assert "Only the 45 genes of X are imputed; .raw has 240" in caplog.text
    np.testing.assert_array_equal(
        read_counts(anndata.AnnData(var=adata.var, layers={"counts": X}, obs=adata.obs)),
        to_array(X),
    )


@pytest.mark.parametrize(
    ("names", "columns", "expected"),
    [
        (["adt-1", "pct-1", "areA", "pct_mt", "RP11-206-10"], {}, [0, 1, 2, 4]),
        (
            ["Area", "ADT-CD3", "CD8"],
            {"kind": ["Gene Expression", "Gene Expression", "Antibody Capture"]},
            [0, 1],
        ),
        (
            ["A", "B", "C"],
            {"feature_types-0": ["GEX", "ADT", None], "feature_types-1": [None, None, "ADT"]},
            [0],
        ),
        (["A", "B"], {"modality": ["RNA", "ATAC"]}, [0]),
        (["A", "B", "C"], {"feature_type": ["mRNA", "lncRNA", "protein_coding"]}, [0, 1, 2]),
        (
            [
                "A",
                "chr1:100-200",
                "chrX-5-90",
                "Hashtag_2",
                "HTO1",
                "UnassignedCodeword_0001",
                "NegControlProbe_7",
            ],
            {},
            [0],
        ),
    ],
)
def test_which_features_are_genes(names, columns, expected):
    assert get_gene_indices(pd.DataFrame(columns, index=names)).tolist() == expected


def test_other_features_are_reported(caplog):
    adata = make_small_adata()
    adata.var_names = ["Hashtag1", *adata.var_names[1:]]
    impute(adata)
    assert "1 of type 'Multiplexing Capture' (Hashtag1)" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("uses_command", [False, True])
def test_every_lab_file(uses_command, run, tmp_path):
    directory = get_reference_path("inputs_2")
    for name, case in json.loads((directory / "expected.json").read_text()).items():
        model = fit(read(directory / case["reference"])) if "reference" in case else None
        if uses_command:
            options = ["--model", tmp_path / "a.skimpute"] if model else []
            if model:
                save_model(model, options[1])
            assert (
                run("impute --force -o", tmp_path / "out.h5ad", directory / name, *options).status
                == 0
            ), name
            adata = read(tmp_path / "out.h5ad")
        else:
            impute(adata := read(directory / name), model=model)
        result, is_imputed = adata.to_df("imputed"), adata.var["imputed"]
        others = case.get("unchanged_features", [])
        genes = result.drop(columns=others)
        assert genes.shape == (case["cells"], case["genes"]), name
        assert genes.to_numpy().sum() == pytest.approx(case["total_counts"], rel=0.01), name
        assert is_imputed[case.get("imputed_genes", [])].all(), name
        assert not is_imputed[others].any(), name
        if others:
            np.testing.assert_array_equal(result[others], adata.to_df()[others])
        for cell, total in case.get("row_totals", {}).items():
            assert genes.loc[cell].sum() == pytest.approx(total, rel=0.01), name
        if "selected_cells" in case:
            is_selected = adata.obs_names.isin(case["selected_cells"])
            sums = result[case["selected_genes"]].sum(axis=1)
            assert (
                sums[is_selected].sum()
                <= case.get("max_fraction", 1) * genes[is_selected].to_numpy().sum()
            )
            assert sums[is_selected].mean() <= case.get("max_ratio", 1) * sums[~is_selected].mean()


@pytest.mark.parametrize("seed", range(4))
def test_roots_of_a_normalised_panel_are_recovered(seed):
    counts = to_array(
        make_counts(200, 120, 3, setting="umi", depth=40 * 3**seed, random_state=seed).counts
    )
    roots = np.sqrt(1e4 * counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))
    np.testing.assert_array_equal(read_counts(anndata.AnnData(sp.csr_matrix(roots))), counts)
