"""Figures of count matrices."""

from collections.abc import Sequence
from typing import Any, Literal

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from skimpute.plot._axes import BLUE, GREY, escape_labels, prepare_axes
from skimpute.preprocessing import compute_log_pca, log_normalize
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    check_counts,
    compute_gene_moments,
    compute_group_sums,
    compute_umap,
    find_nearest_neighbors,
    safe_divide,
    sample_indices,
)

_MAX_POINTS = 5000


def _encode_labels(labels: Any, n_cells: int) -> tuple[Array, list[str]]:
    if len(labels) != n_cells:
        raise ValueError(f"There are {len(labels)} labels for {n_cells} cells.")
    codes, names = pd.factorize(pd.Series(np.asarray(labels)), sort=True, use_na_sentinel=False)
    return codes, escape_labels(names)


def _compute_detection(counts: CSR, is_expected: bool) -> CSR:
    """Return the probability that each entry is non-zero."""
    return -(-counts).expm1() if is_expected else counts.sign()


def embedding(
    X: Matrix,
    labels: Any = None,
    *,
    method: Literal["umap", "pca"] = "umap",
    legend: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Scatter up to 5,000 cells of the counts ``X`` in a UMAP or PCA of their logs.

    Tight clusters after imputation are no evidence that they are real.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X, _, groups = make_counts(60, 100, 2, random_state=0)
    >>> embedding(X, groups, method="pca").get_xlabel()
    'PC 1'
    """
    if method not in ("umap", "pca"):
        raise ValueError(f"method={method!r} is not valid: choose 'umap' or 'pca'.")
    X = check_counts(X)
    codes, names = _encode_labels(
        np.zeros(X.shape[0], int) if labels is None else labels, X.shape[0]
    )
    plotted_rows = sample_indices(X.shape[0], _MAX_POINTS, np.random.default_rng(0))
    points, axis = np.pad(compute_log_pca(X[plotted_rows]), ((0, 0), (0, 1))), "PC"
    if method == "umap" and len(points) > 16:
        points = compute_umap(points, find_nearest_neighbors(points, points, 15), 2, 0.3, 0)
        axis = "UMAP"
    ax = prepare_axes(ax)
    palette = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
    size = float(np.clip(8000 / len(points), 3, 20))
    x, y, codes = points[:, 0], points[:, 1], codes[plotted_rows]
    handles = [
        ax.scatter(x[codes == code], y[codes == code], size, color=palette(code % 20), linewidths=0)
        for code in range(len(names))
    ]
    ax.set(xlabel=f"{axis} 1", ylabel=f"{axis} 2", xticks=[], yticks=[])
    if legend and 1 < len(names) <= 20:
        ax.legend(
            handles, names, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, markerscale=2
        )
    return ax


def zeros_against_mean(
    X: Matrix, imputed: Matrix = None, *, expected_counts: bool = False, ax: Axes | None = None
) -> Axes:
    """Plot each gene's fraction of zeros against its observed mean, with Poisson's curve.

    Genes near the curve have no more zeros than sampling explains. With ``expected_counts``,
    ``imputed`` is the denoiser's output, and the zeros are those of a Poisson draw from it.

    Examples
    --------
    >>> zeros_against_mean([[0, 4], [1, 2]]).get_xscale()
    'log'
    """
    X = check_counts(X)
    mean = compute_gene_moments(X).mean
    is_detected, ax = mean > 0, prepare_axes(ax)
    for name, matrix, color in (("observed", X, GREY), ("imputed", imputed, BLUE)):
        if matrix is not None:
            detection = _compute_detection(
                check_counts(matrix), expected_counts and name == "imputed"
            )
            zeros = 1 - compute_gene_moments(detection).mean
            ax.scatter(
                mean[is_detected],
                zeros[is_detected],
                5,
                color=color,
                alpha=0.5,
                linewidths=0,
                label=name,
            )
    grid = np.geomspace(mean[is_detected].min(initial=1), mean.max(initial=1), 200)
    ax.plot(grid, np.exp(-grid), color="black", linewidth=1, label="Poisson")
    ax.set(xscale="log", xlabel="Observed mean count", ylabel="Fraction of zeros")
    ax.legend(frameon=False, markerscale=3)
    return ax


def select_top_markers(X: Matrix, labels: Any, per_group: int = 3) -> list[int]:
    """Return the genes whose mean log value is highest in each group, against the other cells."""
    logs = log_normalize(check_counts(X), 1e4)
    codes, names = _encode_labels(labels, logs.shape[0])
    sums, sizes = compute_group_sums(logs, codes, len(names)), np.bincount(codes)[:, None]
    excess = sums / sizes - safe_divide(sums.sum(axis=0) - sums, len(codes) - sizes)
    return list(dict.fromkeys(np.argsort(-excess, axis=1)[:, :per_group].ravel().tolist()))


def markers(
    X: Matrix,
    labels: Any,
    genes: Sequence[int] | None = None,
    *,
    gene_names: Any = None,
    expected_counts: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw genes by group as dots: size is the fraction of cells with the gene, colour its level.

    ``genes`` are indices, by default each group's three best markers. The level is the mean
    log-normalised value, relative to the gene's highest group. With ``expected_counts``, the size
    is the probability of a non-zero Poisson draw, as suits the denoiser's output.

    Examples
    --------
    >>> ax = markers([[9, 0], [0, 7]], ["a", "b"], gene_names=["LYZ", "CD3E"])
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['LYZ', 'CD3E']
    """
    gene_indices = select_top_markers(X, labels) if genes is None else list(genes)
    counts = check_counts(X)
    logs = log_normalize(counts, 1e4)[:, gene_indices]
    detection = _compute_detection(counts[:, gene_indices], expected_counts)
    codes, groups = _encode_labels(labels, logs.shape[0])
    sizes = np.bincount(codes)[:, None]
    level = compute_group_sums(logs, codes, len(groups)) / sizes
    detected_fraction = compute_group_sums(detection, codes, len(groups)) / sizes
    ax = prepare_axes(ax, 2.5 + 0.25 * len(gene_indices), 1.5 + 0.28 * len(groups))
    y, x = np.indices(level.shape)
    colors = safe_divide(level, level.max(axis=0))
    ax.scatter(
        x,
        y,
        90 * detected_fraction,
        c=colors,
        cmap="Blues",
        vmin=0,
        vmax=1,
        edgecolors=GREY,
        linewidths=0.3,
    )
    names = gene_indices if gene_names is None else np.asarray(gene_names)[gene_indices]
    ax.set_xticks(range(len(gene_indices)), escape_labels(names), rotation=90)
    ax.set_yticks(range(len(groups)), groups)
    ax.set(xlim=(-0.7, len(gene_indices) - 0.3), ylim=(len(groups) - 0.4, -0.6))
    return ax
