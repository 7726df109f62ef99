"""``skimpute differential``."""

from pathlib import Path
from typing import Any

import click

from skimpute.analysis import find_differential_genes
from skimpute.cli._console import ProgressCallback, to_single_line
from skimpute.cli._settings import parse_batch_keys
from skimpute.io import ReadOptions, check_output, escape_formula, open_samples, write_atomically
from skimpute.utils import get_column

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def run_differential(
    log_progress: ProgressCallback,
    sources: tuple[Path, ...],
    output: Path,
    column: str,
    test: str,
    reference: str,
    groupby: str | None,
    replicate: str,
    covariates: tuple[str, ...],
    min_cells: int,
    force: bool,
    layer: str | None,
    **options: Any,
) -> None:
    """Write the table of `find_differential_genes`, and print its design."""
    if output.suffix.lower() not in _SEPARATORS:
        raise ValueError(f"The result is a table: name it {output.stem}.csv or {output.stem}.tsv.")
    check_output(output, sources, force=force)
    log_progress(f"Reading {', '.join(map(str, sources))}")
    with write_atomically(output) as temporary_path:
        read_options = ReadOptions(temporary_directory=temporary_path.parent, **options)
        with open_samples(sources, read_options, layer) as (adata, _):
            # The command line gives text, and the column may hold numbers.
            values = {
                str(value): value for value in get_column(adata.obs, "column", column).unique()
            }
            names = parse_batch_keys(covariates, adata.obs)
            table = find_differential_genes(
                adata,
                column,
                values.get(test, test),
                values.get(reference, reference),
                groupby=groupby,
                replicate=None if replicate == "none" else replicate,
                covariates=names,
                min_cells=min_cells,
                layer=layer if len(sources) == 1 else None,
            )
        escaped = {name: table[name].astype(str).map(escape_formula) for name in ("group", "gene")}
        table.assign(**escaped).to_csv(
            temporary_path, sep=_SEPARATORS[output.suffix.lower()], index=False
        )
    click.echo(
        to_single_line(
            f"{(table['qvalue'] < 0.05).sum():,} of {len(table):,} tests have qvalue < 0.05. "
            f"Design: {table.attrs['design']}, {table.attrs['formula']}."
        )
    )
    log_progress(f"Wrote {output}")
