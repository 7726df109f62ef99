"""``skimpute demo``."""

from pathlib import Path

import click
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from skimpute import TsImputer, metrics
from skimpute.cli._console import ProgressCallback
from skimpute.datasets import make_counts
from skimpute.io import check_output, write_atomically
from skimpute.utils import compute_group_sums

_SIGNATURE = "skimpute demo"


def _is_earlier_demo(path: Path) -> bool:
    """Return whether ``path`` is a PNG with the demo's uncompressed text chunk."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_SIGNATURE}".encode() in file.read(1024)


def run_demo(log_progress: ProgressCallback, output: Path, seed: int, force: bool) -> None:
    """Impute a simulation, print how near the truth it comes, and draw it."""
    if output.suffix.lower() != ".png":
        raise ValueError(f"The figure is a PNG image: name it {output.stem}.png.")
    check_output(output, (), force=force or _is_earlier_demo(output))
    log_progress("Simulating 600 cells of 4 types and 2,000 genes, with dropout")
    counts, truth, groups = make_counts(600, 2000, 4, de_strength=1.5, random_state=seed)
    log_progress("Imputing with TsImputer")
    versions = {"before": counts, "after": TsImputer(random_state=seed).fit_transform(counts)}
    table = {
        name: {
            "r with the truth, per gene": metrics.gene_correlation(truth, X),
            "r with the truth, per cell": metrics.cell_correlation(truth, X),
            "RMSE of log1p counts": metrics.rmse(truth, X),
            "dropouts filled": metrics.dropout_sensitivity(truth, counts, X),
            "true zeros kept": metrics.dropout_specificity(truth, counts, X),
        }
        for name, X in versions.items()
    }
    click.echo(pd.DataFrame(table).to_string(float_format="{:.2f}".format))

    means = (
        compute_group_sums(truth.log1p(), groups, groups.max() + 1) / np.bincount(groups)[:, None]
    )
    genes = np.argsort(-means.std(axis=0))[:120]
    genes = genes[np.argsort((means - means.mean(axis=0))[:, genes].argmax(axis=0), kind="stable")]
    figure = Figure((10, 3.4), layout="constrained")
    panels = {"Truth": truth, "Observed": counts, "Imputed": versions["after"]}
    for ax, (title, X) in zip(figure.subplots(1, 3), panels.items(), strict=True):
        logs = np.log1p(X[np.argsort(groups)][:, genes].toarray())
        image = ax.imshow(
            logs, aspect="auto", vmin=0, vmax=7, cmap="magma", interpolation="nearest"
        )
        ax.set(title=title, xlabel="Marker genes", ylabel="Cells, by type", xticks=[], yticks=[])
    figure.colorbar(image, label="log1p counts")
    with write_atomically(output) as temporary_path:
        figure.savefig(temporary_path, dpi=100, metadata={"Software": _SIGNATURE})
    click.echo(f"Saved {output}")
