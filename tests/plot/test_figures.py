"""The values that the figures display."""

import numpy as np
import pandas as pd
import pytest

from skimpute import impute, plot
from tests.helpers import TRANSFORMS, assert_close, make_small_adata, to_array


def test_ablation_plots_the_table_column():
    table = pd.DataFrame({"method": ["full", "unimputed"], "ari": [0.8, 0.6], "ari_std": 0.02})
    np.testing.assert_array_equal(plot.ablation(table).containers[0][0].get_xdata(), table["ari"])


def test_zero_plot_shows_each_genes_mean_and_zero_fraction():
    ax = plot.zeros_against_mean([[0, 4], [1, 2]])
    np.testing.assert_allclose(ax.collections[0].get_offsets(), [[0.5, 0.5], [3, 0]])


def test_expected_counts_are_plotted_as_detection_probabilities():
    expected = np.array([[0.1, 2.0], [0.3, 1.0]])
    ax = plot.zeros_against_mean([[0, 4], [1, 2]], expected, expected_counts=True)
    np.testing.assert_allclose(
        ax.collections[1].get_offsets()[:, 1], np.exp(-expected).mean(axis=0), rtol=1e-5
    )
    sizes = (
        plot.markers(expected, ["a", "b"], [0, 1], expected_counts=True).collections[0].get_sizes()
    )
    np.testing.assert_allclose(sizes, 90 * (1 - np.exp(-expected)).ravel(), rtol=1e-5)


def test_figures_take_an_anndata_and_label_genes_as_asked():
    adata = make_small_adata()
    adata.var["symbol"] = adata.var_names.str.upper()
    expected = plot.markers(adata.X, adata.obs["type"], ["GENE7"], gene_names=adata.var["symbol"])
    adata.X = TRANSFORMS["log1p"](adata.X)
    impute(adata, extra_layers=["detected"])
    ax = plot.markers(adata, "type", ["GENE7"])
    assert [label.get_text() for label in ax.get_xticklabels()] == ["GENE7"]
    assert_close(ax.collections[0].get_array(), expected.collections[0].get_array())
    assert ax.get_legend() is not None
    assert ax.collections[0].colorbar is not None
    sizes = plot.markers(adata, "type", ["gene7"], layer="imputed").collections[0].get_sizes()
    assert_close(
        sizes / 90,
        adata.to_df("imputed_detected")["gene7"].groupby(adata.obs["type"], observed=True).mean(),
    )
    assert len(plot.embedding(adata, "type", method="pca").collections) == 3
    assert len(plot.zeros_against_mean(adata).collections) == 2
    raw, denoised = (
        ax.collections[0] for ax in plot.genes_on_embedding(adata, ["GENE7"], method="pca")[:, 0]
    )
    assert raw.get_clim() == denoised.get_clim()
    assert_close(raw.get_array(), to_array(adata.X)[:, 7])
    with pytest.raises(ValueError, match="labels='kind' not found"):
        plot.embedding(adata, "kind")
