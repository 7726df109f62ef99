"""The self-contained HTML page of an assessment."""

import base64
import io
import warnings
from importlib.resources import files
from typing import Any

import anndata
import jinja2
import numpy as np

import skimpute
from skimpute.adapters import METHODS
from skimpute.report._assess import Assessment
from skimpute.utils import Estimator

_MAX_MARKERS, _MAX_MARKERS_PER_GROUP = 48, 8
_MAX_BATCH_PANELS = 2


def _encode_figure(figure: Any) -> str:
    image = io.BytesIO()
    with warnings.catch_warnings():
        # The names are also on the page as text, where the browser has the fonts for them.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(image, format="png", dpi=120)
    return base64.b64encode(image.getvalue()).decode()


def _draw_figures(assessment: Assessment, estimator: Estimator, genes: list[int]) -> dict[str, str]:
    from matplotlib.figure import Figure

    from skimpute.plot import embed_cells

    counts, groups = assessment.counts, assessment.groups
    imputed = estimator.fit_transform(counts, batch=assessment.batch)
    is_expected = not estimator.describe_outputs().preserves_observed
    sizes = {
        "cells": (10, 4.2),
        "zeros": (6, 4),
        "markers": (10, 4.5 + 0.5 * min(len(set(groups)), 40)),
    }
    figures = {name: Figure(size, layout="constrained") for name, size in sizes.items()}
    skimpute.plot.zeros_against_mean(
        counts, imputed, expected_counts=is_expected, ax=figures["zeros"].subplots()
    )
    versions = {"Observed": counts, f"After {assessment.advice.method}": imputed}
    axes = zip(figures["cells"].subplots(1, 2), figures["markers"].subplots(2, 1), strict=True)
    for (title, X), (scatter, dots) in zip(versions.items(), axes, strict=True):
        cells = anndata.AnnData(
            obsm={"X_umap": embed_cells(X, None, "umap")[1]}, shape=(len(groups), 0)
        )
        skimpute.plot.embedding(cells, groups, legend=X is imputed, ax=scatter).set_title(title)
        skimpute.plot.markers(
            X,
            groups,
            genes,
            gene_names=assessment.genes,
            expected_counts=is_expected and X is imputed,
            ax=dots,
        ).set_title(title, loc="left")
    if assessment.batch is not None:
        names = assessment.batch_names[:_MAX_BATCH_PANELS]
        figures["batches"] = Figure((5 * len(names), 4.2), layout="constrained")
        for column, ax in enumerate(figures["batches"].subplots(1, len(names), squeeze=False)[0]):
            skimpute.plot.embedding(cells, assessment.batch[column], ax=ax)
            ax.set_title(names[column], parse_math=False)
    return {name: _encode_figure(figure) for name, figure in figures.items()}


def render_page(assessment: Assessment, source: str) -> str:
    """Return the page. Every name from the data is escaped."""
    names = np.unique(assessment.groups)
    per_group = int(np.clip(_MAX_MARKERS // len(names), 1, _MAX_MARKERS_PER_GROUP))
    genes = skimpute.plot.select_top_markers(assessment.counts, assessment.groups, per_group)[
        :_MAX_MARKERS
    ]
    estimator = METHODS[assessment.advice.method](random_state=assessment.seed)
    template = files("skimpute.report").joinpath("page.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True).render(
        source=source,
        assessment=assessment,
        table=assessment.format_table(),
        figures=_draw_figures(assessment, estimator, genes),
        is_expected=not estimator.describe_outputs().preserves_observed,
        groups=names,
        markers=assessment.genes[genes],
        version=skimpute.__version__,
    )
