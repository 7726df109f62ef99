"""The choice of the matrix that holds the counts, among ``X``, the layers and ``.raw``."""

import logging
import re
from typing import NamedTuple, cast

import anndata

from skimpute.io._features import get_gene_indices
from skimpute.io._inspection import LayerInspection, inspect_layer, read_inspected_rows
from skimpute.io._layers import RAW, format_layer, list_matrices, load_frame, open_layer
from skimpute.io._result_fields import list_all_result_fields
from skimpute.preprocessing import CountRecovery, is_integer_valued
from skimpute.utils import CSR, ChunkedMatrix, Converter, NotCountsError

COUNT_NAME = re.compile("count|umi|raw", re.IGNORECASE)
#: Layers of RNA velocity hold only part of each cell's counts, and SCTransform's are estimates.
OTHER_NAME = re.compile("spliced|ambiguous|mature|nascent|sct", re.IGNORECASE)
_Inspections = dict[str | None, LayerInspection]


class CountLayer(NamedTuple):
    """The matrix that was chosen."""

    name: str | None
    #: All features, with any recovery applied.
    matrix: ChunkedMatrix
    #: Gene counts of evenly spaced rows.
    sample: CSR
    #: The transforms that are inverted, or the empty string.
    recovered_from: str


def _inspect_layers(adata: anndata.AnnData) -> _Inspections:
    """Inspect every matrix but skimpute's results, of which a copy is no counts either."""
    fields = list_all_result_fields(adata)
    results = [name for name in adata.layers if f"layers/{name}" in fields]
    inspections: _Inspections = {}
    for name in list_matrices(adata):
        if name not in results:
            try:
                inspections[name] = inspect_layer(adata, name)
            except ValueError as error:
                if name != RAW:
                    raise
                inspections[name] = LayerInspection(None, error=f"cannot be used ({error})")
    for result in set(results) & set(adata.uns):
        imputed = read_inspected_rows(adata, result)[0]
        # An imputer that filled nothing returns the counts themselves.
        if not adata.uns[result].get("idle_reason") and not is_integer_valued(imputed.data):
            for name, inspection in inspections.items():
                if not inspection.error and (inspection.counts != imputed).nnz == 0:
                    inspections[name] = LayerInspection(
                        None, error=f"is a copy of the result {result!r}"
                    )
    return inspections


def check_any_layer(adata: anndata.AnnData) -> None:
    """Raise unless some matrix holds counts or recoverable counts."""
    if inspect_layer(adata, next(iter(list_matrices(adata)), None)).error:
        _check_any_is_valid(adata, _inspect_layers(adata))


def _check_any_is_valid(adata: anndata.AnnData, inspections: _Inspections) -> None:
    if all(inspection.error for inspection in inspections.values()):
        reasons = "; ".join(
            f"{format_layer(adata, name)} {i.error}" for name, i in inspections.items()
        )
        raise NotCountsError(
            f"The data hold no counts, and raw counts are needed: {reasons or 'there is no X'}."
        )


def _is_corrected(counts: CSR, original: CSR) -> bool:
    """Return whether ``counts`` equal ``original``, or have molecules removed, such as ambient RNA.

    The removal of whole genes, as in a CELLxGENE file, is no correction.
    """
    removed = original - counts
    return bool(
        removed.min() >= 0
        and (removed.nnz == 0 or (removed.getnnz(axis=0) * counts.getnnz(axis=0)).any())
    )


def rank_layers(inspections: _Inspections) -> list[str | None]:
    """Return the matrices with the best evidence of being the counts; several are ambiguous.

    Stored integers under a name of counts come first, then ``X``, and then what else has such a
    name. ``X`` stays first if it is stored, and is those integers or their correction.
    """
    valid = {name: i for name, i in inspections.items() if not i.error and i.counts.nnz}
    main = valid.get(None)

    def rank(name: str | None) -> tuple[int, bool, bool]:
        counts, recovery, _ = valid[name]
        is_stored = not recovery and is_integer_valued(counts.data)
        if name is None:
            return 2, True, True
        if COUNT_NAME.search(name) and not OTHER_NAME.search(name):
            is_superseded = main and not main.recovery and _is_corrected(main.counts, counts)
            return (
                3 if is_stored and not is_superseded else 1,
                name.lower() == "counts",
                name != RAW,
            )
        return (
            3 * bool(is_stored and main and main.recovery and (main.counts != counts).nnz == 0),
            False,
            False,
        )

    ranks = {name: rank(name) for name in valid}
    best = [name for name in valid if ranks[name] == max(ranks.values()) and ranks[name][0]]
    return (
        best[:1]
        if all((valid[name].counts != valid[best[0]].counts).nnz == 0 for name in best)
        else best
    )


def open_counts(adata: anndata.AnnData, layer: str | None) -> CountLayer:
    """Open ``layer``, or without one the matrix that ranks first, and log what was seen."""
    logger = logging.getLogger("skimpute")
    inspections: _Inspections = (
        _inspect_layers(adata) if layer is None else {layer: inspect_layer(adata, layer)}
    )
    best: list[str | None] = rank_layers(inspections) if layer is None else [layer]
    if not best and None in inspections and not inspections[None].error:
        # An empty X is reported as such later.
        best = [None]
    if len(best) != 1 or inspections[best[0]].error:
        inspections = _inspect_layers(adata) | inspections
        _check_any_is_valid(adata, inspections)
        valid = best if len(best) > 1 else [name for name, i in inspections.items() if not i.error]
        finding = (
            inspections[layer].error or "is not the stored counts"
            if layer in inspections
            else "is missing"
        )
        fix = (
            f"use --layer {valid[0]} (in Python, layer={valid[0]!r})"
            if valid[0]
            else "give no layer"
        )
        raise NotCountsError(
            f"{format_layer(adata, layer)} {finding}, and raw counts are needed. They seem to be "
            f"in {' and '.join(format_layer(adata, name) for name in valid)}: {fix}."
        )
    counts, recovery, _ = inspections.pop(name := best[0])
    others = [
        f"{format_layer(adata, other)} {_describe_alternative(i, counts)}"
        for other, i in inspections.items()
    ]
    if name != layer or any(not i.error and (i.counts != counts).nnz for i in inspections.values()):
        logger.warning(
            f"Counts: using {format_layer(adata, name)}{'; '.join(['', *others])}. --layer (in "
            f"Python, layer=) names another matrix."
        )
    if recovery:
        logger.warning(
            f"{format_layer(adata, name)} holds {recovery.describe()}. The counts were recovered "
            f"from it; it is unchanged, and the result is in counts."
        )
    matrix = open_layer(adata, name)
    if (n_stored := matrix.source.shape[1]) > matrix.shape[1]:
        logger.warning(
            f"Only the {matrix.shape[1]:,} genes of X are imputed; .raw has {n_stored:,}. For all "
            f"of them, impute adata.raw.to_adata()."
        )
    if (
        not recovery
        and matrix.source.dtype.kind == "f"
        and matrix.shape[0] > counts.shape[0]
        and is_integer_valued(counts.data)
    ):
        # A small sample of other values may lie between the inspected rows.
        recovery = CountRecovery(
            columns=matrix.subset(columns=get_gene_indices(load_frame(adata.var))).columns
        )
    return CountLayer(
        name,
        matrix.convert(cast(Converter, recovery)) if recovery else matrix,
        counts,
        recovery.describe() if recovery else "",
    )


def _describe_alternative(inspection: LayerInspection, chosen: CSR) -> str:
    if inspection.error:
        return inspection.error
    relation = "other" if (inspection.counts != chosen).nnz else "the same"
    return (
        f"holds {inspection.recovery.describe()} ({relation} counts)"
        if inspection.recovery
        else f"holds {relation} values"
    )
