"""``skimpute impute``."""

import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import numpy as np

from skimpute._anndata import (
    ChunkSummary,
    ImputationPlan,
    check_output_capacity,
    check_result_fields,
    check_result_size,
    connect_to_cluster,
    get_layer_names,
    open_lazy,
    plan_fit,
    plan_reference,
    resolve_estimator,
    write_result,
)
from skimpute.adapters import DEFAULT_METHODS
from skimpute.cli._console import ProgressCallback
from skimpute.cli._input import pop_input_options
from skimpute.cli._settings import build_estimator, split_names
from skimpute.denoiser import StackingDenoiser
from skimpute.io import (
    FORMATS,
    check_output,
    detect_input_format,
    detect_output_format,
    load_model,
    open_samples,
    write_atomically,
)
from skimpute.preprocessing import resolve_count_type
from skimpute.utils import CSR


def run_impute(
    log_progress: ProgressCallback,
    output: Path,
    method: str | None,
    model: Path | None,
    trust: tuple[str, ...],
    extra_layers: tuple[str, ...],
    key_added: str,
    scheduler: str | None,
    force: bool,
    **options: Any,
) -> None:
    """Validate the options, fit or load a model, write the output and print a summary."""
    start, inputs = time.perf_counter(), pop_input_options(options)
    input_formats = [
        detect_input_format(path, inputs.get_read_options()) for path in inputs.sources
    ]
    output_format = detect_output_format(output)
    if scheduler and [*input_formats, output_format] != [FORMATS["zarr"]] * 2:
        raise ValueError(
            "--scheduler needs .zarr input and output, one each, that all workers can reach."
        )
    if extra_layers and not output_format.annotate:
        raise ValueError(
            "--extra-layers needs .h5ad or .zarr output; other formats hold one matrix."
        )
    if model and (
        method or any(options[name] for name in ("genes", "extra_genes", "settings", "device"))
    ):
        raise ValueError(
            "--model keeps the parameters as it was fitted: give --method, --genes, "
            "--extra-genes, --set and --device to `skimpute fit`."
        )
    check_output(output, inputs.sources, force=force, is_directory=output_format.is_directory)
    imputer: Any = (
        load_model(model, split_names(trust))
        if model
        else method and build_estimator(method, **options)
    )

    def check_declared_size(shape: tuple[int, int], first_cells: CSR) -> None:
        # Without --method, --genes is valid only if the counts turn out to be UMIs.
        count_type = (
            "umi" if options["genes"] else resolve_count_type(inputs.count_type, first_cells)
        )
        expected = imputer or build_estimator(DEFAULT_METHODS[count_type], **options)
        genes = getattr(expected, "genes", None)
        n_genes = shape[1] if genes is None else np.size(genes)
        if isinstance(expected, StackingDenoiser) and expected.n_top_genes:
            n_genes = min(n_genes, expected.n_top_genes)
        check_result_size(
            expected,
            (shape[0], n_genes),
            first_cells,
            1,
            0,
            output,
        )

    log_progress(f"Reading {inputs.describe()}")
    with write_atomically(output) as temporary_path, ExitStack() as stack:
        read_options = inputs.get_read_options(temporary_path.parent)
        adata, store_path = stack.enter_context(
            open_samples(inputs.sources, read_options, inputs.layer, check_declared_size)
        )
        if scheduler:
            stack.enter_context(connect_to_cluster(scheduler))
            adata = open_lazy(store_path)
        source = inputs.build_source(adata)
        if scheduler and not source.matrix.is_lazy:
            raise ValueError("--scheduler needs counts stored by rows; save them as CSR.")
        if model:
            if "n_jobs" in imputer.get_params():
                imputer.set_params(n_jobs=options["jobs"], verbose=not options["quiet"])
            plan = plan_reference(imputer, source)
        else:
            imputer = imputer or build_estimator(source.select_method(), **options)
            plan = plan_fit(resolve_estimator(imputer, source), source)
        names = [
            name.removeprefix("?")
            for name in split_names(extra_layers)
            if not name.startswith("?") or name[1:] in plan.outputs.extra_layers
        ]
        layer_names = get_layer_names(plan, key_added, names)
        check_result_fields(
            source, plan, layer_names, "none" if output_format.annotate and not force else "all"
        )
        check_output_capacity(source, plan, len(layer_names), store_path, temporary_path)
        annotations, summaries = write_result(source, plan, layer_names, store_path, temporary_path)
    if not options["quiet"]:
        click.echo(
            _format_summary(plan, annotations, summaries, key_added, time.perf_counter() - start)
        )
        click.echo(
            f"Wrote {f'{plan.slot}[{key_added!r}] of ' if output_format.annotate else ''}{output}"
        )


def _format_summary(
    plan: ImputationPlan,
    annotations: dict[str, Any],
    summaries: list[ChunkSummary],
    key: str,
    seconds: float,
) -> str:
    groups, is_imputed = annotations[f"obs/{key}_group"], annotations[f"var/{key}"]
    record = annotations[f"uns/{key}"]
    n_zeros = sum(summary.n_zeros for summary in summaries)
    n_filled = sum(summary.n_filled for summary in summaries)
    if not plan.outputs.preserves_observed:
        # The fit has shown the verdict.
        outcome = "Those genes were re-estimated."
    elif n_filled:
        outcome = (
            f"Filled {n_filled:,} of {n_zeros:,} zeros ({n_filled / n_zeros:.1%}); "
            "observed counts are unchanged."
        )
    else:
        outcome = f"Nothing was filled: {record.get('idle_reason', 'no dropout was found')}."
    return (
        f"{record['method']}: {is_imputed.sum():,} of {len(is_imputed):,} genes, in "
        f"{groups.notna().sum():,} cells of {len(groups.categories)} group(s), in {seconds:.1f} s."
        f"\n{outcome}"
    )
