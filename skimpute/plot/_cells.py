"""Figures of count matrices."""

from collections.abc import Sequence
from typing import Any, Literal

import anndata
import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.lines import Line2D

from skimpute.plot._axes import BLUE, GREY, prepare_axes
from skimpute.plot._inputs import (
    check_stored_genes,
    encode_labels,
    get_counts,
    is_denoised,
    resolve_genes,
)
from skimpute.preprocessing import compute_log_pca, log_normalize
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    check_counts,
    compute_gene_means,
    compute_group_sums,
    compute_umap,
    find_nearest_neighbors,
    safe_divide,
    sample_indices,
    to_dense,
)

_MAX_POINTS = 5000
#: The area of a dot whose cells all have the gene, in square points.
_DOT_AREA = 90
_EXPRESSION_COLORS = LinearSegmentedColormap.from_list("expression", ["#d9d9d9", BLUE, "#08214d"])


def _compute_detection(counts: CSR, is_expected: bool) -> CSR:
    """Return the probability that each entry is non-zero."""
    return -(-counts).expm1() if is_expected else counts.sign()


def embed_cells(X: Any, layer: str | None, method: str) -> tuple[Array, Array, str]:
    """Return the plotted rows, their two coordinates, and the name of the axes."""
    if method not in ("umap", "pca"):
        raise ValueError(f"method={method!r} is not valid: choose 'umap' or 'pca'.")
    stored = X.obsm if isinstance(X, anndata.AnnData) and layer is None else {}
    axis = "UMAP" if method == "umap" else "PC"
    if f"X_{method}" in stored:
        return np.arange(X.shape[0]), np.asarray(stored[f"X_{method}"])[:, :2], axis
    rows = sample_indices(np.shape(X)[0], _MAX_POINTS, np.random.default_rng(0))
    points = (
        stored["X_imputed"][rows]
        if "X_imputed" in stored
        else compute_log_pca(get_counts(X, layer)[rows])
    )
    points = np.pad(points, ((0, 0), (0, 1)))
    if method == "pca" or len(points) <= 16:
        return rows, points[:, :2], "PC"
    return rows, compute_umap(points, find_nearest_neighbors(points, points, 15), 2, 0.3, 0), axis


def _get_point_size(n_points: int) -> float:
    return float(np.clip(8000 / n_points, 3, 20))


def embedding(
    X: Matrix | anndata.AnnData,
    labels: Any = None,
    *,
    method: Literal["umap", "pca"] = "umap",
    legend: bool = True,
    layer: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Scatter up to 5,000 cells of the counts ``X`` in a UMAP or PCA of their logs.

    Of an AnnData, ``labels`` may be a key of ``obs``. Without a ``layer``, a stored ``X_umap`` or
    ``X_pca`` is used, or else ``X_imputed``. Tight clusters after imputation are no evidence that
    they are real.

    Examples
    --------
    >>> from skimpute.datasets import make_counts
    >>> X, _, groups = make_counts(60, 100, 2, random_state=0)
    >>> embedding(X, groups, method="pca").get_xlabel()
    'PC 1'
    """
    codes, names = encode_labels(X, np.zeros(np.shape(X)[0], int) if labels is None else labels)
    plotted_rows, points, axis = embed_cells(X, layer, method)
    ax = prepare_axes(ax)
    palette = matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"]
    size = _get_point_size(len(points))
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


def genes_on_embedding(
    adata: anndata.AnnData,
    genes: Sequence[str],
    *,
    key: str = "imputed",
    method: Literal["umap", "pca"] = "umap",
    axes: Any = None,
) -> Array:
    """Colour the cells of `embedding` by each of ``genes``: raw above, the layer ``key`` below.

    Both panels of a gene share one scale, ``log1p`` of counts per 10,000. Returns the 2 x n_genes
    ``axes``.

    Examples
    --------
    >>> import skimpute
    >>> X = skimpute.datasets.make_counts(200, 300, 2, setting="umi", random_state=0).counts
    >>> adata = anndata.AnnData(X)
    >>> skimpute.impute(adata)
    >>> genes_on_embedding(adata, ["4", "7", "9"], method="pca").shape
    (2, 3)
    """
    indices, names = resolve_genes(adata, genes)
    check_stored_genes(adata, key, indices)
    matrices = get_counts(adata), get_counts(adata, key)
    rows, points, _ = embed_cells(adata, None, method)
    logs = np.array([to_dense(log_normalize(X[rows], 1e4)[:, indices]) for X in matrices])
    if axes is None:
        import matplotlib.pyplot as plt

        _, axes = plt.subplots(
            2, len(indices), figsize=(2.6 * len(indices) + 0.4, 5.6), layout="constrained"
        )
    axes = np.reshape(axes, (2, len(indices)))
    for column, name in enumerate(names):
        values = logs[:, :, column]
        maximum = np.quantile(values[values > 0], 0.99) if values.any() else 1
        for ax, colors in zip(axes[:, column], values, strict=True):
            dots = ax.scatter(
                *points.T,
                _get_point_size(len(points)),
                colors,
                cmap=_EXPRESSION_COLORS,
                vmin=0,
                vmax=maximum,
                linewidths=0,
                rasterized=True,
            )
            ax.set(xticks=[], yticks=[], frame_on=False)
        axes[0, column].set_title(name, style="italic")
        ax.figure.colorbar(
            dots, ax=axes[:, column], location="bottom", shrink=0.7, label="log1p per 10,000"
        )
    axes[0, 0].set_ylabel("Raw")
    axes[1, 0].set_ylabel("Denoised" if is_denoised(adata, key) else "Imputed")
    return axes


def zeros_against_mean(
    X: Matrix | anndata.AnnData,
    imputed: Matrix | str | None = None,
    *,
    expected_counts: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Plot each gene's fraction of zeros against its observed mean, with Poisson's curve.

    Genes near the curve have no more zeros than sampling explains. With ``expected_counts``,
    ``imputed`` is the denoiser's output, and the zeros are those of a Poisson draw from it. Of an
    AnnData, ``imputed`` is a layer, by default ``"imputed"`` if there is one.

    Examples
    --------
    >>> zeros_against_mean([[0, 4], [1, 2]]).get_xscale()
    'log'
    """
    if imputed is None and "imputed" in getattr(X, "layers", ()):
        imputed = "imputed"
    if isinstance(imputed, str):
        expected_counts, imputed = (
            expected_counts or is_denoised(X, imputed),
            get_counts(X, imputed),
        )
    X = get_counts(X)
    mean = compute_gene_means(X)
    is_detected, ax = mean > 0, prepare_axes(ax)
    for name, matrix, color in (("observed", X, GREY), ("imputed", imputed, BLUE)):
        if matrix is not None:
            detection = _compute_detection(
                check_counts(matrix), expected_counts and name == "imputed"
            )
            zeros = 1 - compute_gene_means(detection)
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


def select_top_markers(X: Matrix | anndata.AnnData, labels: Any, per_group: int = 3) -> list[int]:
    """Return the genes that are highest in each group, and specific to it."""
    logs = log_normalize(get_counts(X), 1e4)
    codes, names = encode_labels(X, labels)
    sums, sizes = compute_group_sums(logs, codes, len(names)), np.bincount(codes)[:, None]
    own, others = sums / sizes, safe_divide(sums.sum(axis=0) - sums, len(codes) - sizes)
    # A difference alone favours ribosomal genes, which are high in every group.
    scores = (own - others) * safe_divide(own, own + 3 * others) ** 2 * (own >= own.max(axis=0))
    return list(dict.fromkeys(np.argsort(-scores, axis=1)[:, :per_group].ravel().tolist()))


def markers(
    X: Matrix | anndata.AnnData,
    labels: Any,
    genes: Sequence[int | str] | None = None,
    *,
    gene_names: Any = None,
    expected_counts: bool = False,
    layer: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw genes by group as dots: size is the fraction of cells with the gene, colour its level.

    ``genes`` are names or indices, by default each group's three best markers. The level is the
    mean log-normalised value, relative to the gene's highest group. With ``expected_counts``, the
    size is the probability of a non-zero Poisson draw, as suits the denoiser's output.

    Of an AnnData, ``labels`` may be a key of ``obs``, and the raw counts are drawn unless a
    ``layer`` is named. If the denoiser's calls were stored with it, they give the size.

    Examples
    --------
    >>> ax = markers([[9, 0], [0, 7]], ["a", "b"], gene_names=["LYZ", "CD3E"])
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['LYZ', 'CD3E']
    """
    gene_indices, names = resolve_genes(
        X, select_top_markers(X, labels) if genes is None else genes, gene_names
    )
    (codes, groups), counts = encode_labels(X, labels), get_counts(X, layer)
    check_stored_genes(X, layer, gene_indices)
    logs = log_normalize(counts, 1e4)[:, gene_indices]
    if isinstance(X, anndata.AnnData) and f"{layer}_detected" in {*X.layers, *X.obsm}:
        detection = get_counts(X, f"{layer}_detected")[:, gene_indices]
    else:
        detection = _compute_detection(
            counts[:, gene_indices], expected_counts or is_denoised(X, layer)
        )
    sizes = np.bincount(codes)[:, None]
    level = compute_group_sums(logs, codes, len(groups)) / sizes
    detected_fraction = compute_group_sums(detection, codes, len(groups)) / sizes
    ax = prepare_axes(ax, 4.5 + 0.25 * len(gene_indices), max(1.5 + 0.28 * len(groups), 2.8))
    y, x = np.indices(level.shape)
    colors = safe_divide(level, level.max(axis=0))
    dots = ax.scatter(
        x,
        y,
        _DOT_AREA * detected_fraction,
        c=colors,
        cmap="Blues",
        vmin=0,
        vmax=1,
        edgecolors=GREY,
        linewidths=0.3,
    )
    ax.figure.colorbar(
        dots, ax=ax, label="Level, relative to the highest group", shrink=0.8, pad=0.02
    )
    fractions = (0.1, 0.5, 1.0)
    handles = [
        Line2D([], [], marker="o", markersize=(_DOT_AREA * size) ** 0.5, color=GREY, linestyle="")
        for size in fractions
    ]
    ax.legend(
        handles,
        [f"{size:.0%}" for size in fractions],
        title="Cells with the gene",
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=3,
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        handletextpad=0.1,
        columnspacing=0.6,
    )
    ax.set_xticks(range(len(gene_indices)), names, rotation=90)
    ax.set_yticks(range(len(groups)), groups)
    ax.set(xlim=(-0.7, len(gene_indices) - 0.3), ylim=(len(groups) - 0.4, -0.6))
    return ax
