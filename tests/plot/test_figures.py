"""The values that the figures display."""

import numpy as np
import pandas as pd

from skimpute import plot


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
