"""Which features are genes, and of which genome."""

import logging
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np
import pandas as pd

from skimpute.utils import Array

GENE_EXPRESSION = "Gene Expression"
#: The first four occur only in a declaration of types.
_GENE_TYPES = ("gene expression", "gene_expression", "geneexpression", "gex", "rna", "mrna", "gene")
_MAX_FEATURE_TYPES = 30
_MISSING_TYPES = ("", "nan", "none", "na", "<na>", "n/a")
#: What a declaration of types can hold besides genes. A column of biotypes holds other words.
OTHER_TYPE = re.compile(
    r".*(antibod|antigen|capture|crispr|guide|hashtag|peak|control|codeword|spike|custom).*|adt|hto|atac|prot(ein)?s?"
)
#: Rules out the gene symbols of worms (adt-1, pct-1), and of fungi and bacteria (areA).
_NOT_A_SYMBOL = r"(?!(?-i:(?!hto)[a-z]{3}(-\d+(\.\d+)?|[A-Z]))$)"
#: Names of per-cell metadata, which tables mix with genes. None may be a gene symbol, as IDS is.
CELL_METADATA = re.compile(
    _NOT_A_SYMBOL + r"(?:n_?(count|feature|gene|umi|read)s?([-_. ].+)?"
    r"|(percent|pct|percentage|frac|fraction)[-_. ].+"
    r"|(log1p_|log10_?)?(total[-_. ]?(counts?|umis?|reads?|features|genes)|n_genes|n_counts).*"
    r"|.+[-_. ](ids?|scores?|clusters?|counts?|type|ratio|area|index|centroid|px)|.*_snn_res\..*"
    r"|(umap|tsne|t-sne|x_umap|x_tsne|x_pca)[-_. ]?\d+|pc_\d+|(center|centroid)_?[xyz].*|[xyz]"
    r"|fov|area|volume|width|height|orig[-_. ]ident|leiden|louvain|phase|clusters?|labels?|batch"
    r"|cell[-_. ]?types?|sample|donor|patient|condition|treatment|replicate|timepoint|sex|tissue"
    r"|plate|well|lane|pseudotime|doublet|size[-_. ]?factors?|library[-_. ]?size|sample[-_. "
    r"]?(tag|name))",
    re.IGNORECASE,
)
#: The feature type that a name implies.
_TYPE_PATTERNS = {
    "Antibody Capture": re.compile(
        rf".*(\|pAbO|\(Ab\)|[-_.]TotalSeq[ABC]?|[-_]ADT)|{_NOT_A_SYMBOL}(ADT|HTO)[-_].+",
        re.IGNORECASE,
    ),
    "Multiplexing Capture": re.compile(
        r"hash[-_. ]?tag.*|(HTO|hash)[-_. ]?\d+.*|CMO\d{3}", re.IGNORECASE
    ),
    "Peaks": re.compile(r"(chr[\w.]+[-_:]|[\w.]+:)\d+[-_]\d+", re.IGNORECASE),
    "Summary": re.compile(
        r"__\w+|N_(unmapped|multimapping|noFeature|ambiguous)|no_feature|ambiguous|too_low_aQual"
        r"|not_aligned|alignment_not_unique|Unassigned_\w+",
        re.IGNORECASE,
    ),
    "Negative Control": re.compile(
        r"(NegPrb|NegControl|SystemControl|FalseCode|Negative\d|BLANK[-_]|antisense[-_]|Intergenic_Region)"
        r".*|[a-z]+[-_ ]?Codeword[-_ ]?\d+",
        re.IGNORECASE,
    ),
    # Single letters are gene symbols in flies, and so are metadata only as columns of a table.
    "Cell Metadata": re.compile(f"(?!.$)({CELL_METADATA.pattern})", re.IGNORECASE),
}
_NOT_A_GENE = re.compile(
    "|".join(pattern.pattern for pattern in _TYPE_PATTERNS.values()), re.IGNORECASE
)


def _find_declared_types(var: pd.DataFrame) -> Iterator[tuple[Array, Array]]:
    """Yield where each column that declares feature types has a value, and the types there."""
    for name, column in var.select_dtypes(exclude=["number", "bool"]).items():
        codes, values = pd.factorize(column.astype(object).map(str))
        if len(values) > _MAX_FEATURE_TYPES:
            continue
        words = [value.strip().lower() for value in values]
        present = set(words) - set(_MISSING_TYPES)
        others = present - set(_GENE_TYPES)
        if (
            name == "feature_types"
            or present & set(_GENE_TYPES[:4])
            or (present and all(map(OTHER_TYPE.fullmatch, others)))
        ):
            types = [
                GENE_EXPRESSION if word in _GENE_TYPES else value.strip()
                for word, value in zip(words, values, strict=True)
            ]
            yield ~np.isin(words, _MISSING_TYPES)[codes], np.array(types, object)[codes]


def get_feature_types(var: pd.DataFrame) -> Array:
    """Return each feature's type: as a column declares it, else from its name, else a gene."""
    types, is_declared = np.full(len(var), GENE_EXPRESSION, object), np.zeros(len(var), bool)
    for has_value, declared in _find_declared_types(var):
        types = np.where(has_value & (types == GENE_EXPRESSION), declared, types)
        is_declared |= has_value
    types[~is_declared] = _infer_types(tuple(map(str, var.index[~is_declared].tolist())))
    return types


# Opening a file asks several times about the same names.
@lru_cache(maxsize=1)
def _infer_types(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(
        next(key for key, pattern in _TYPE_PATTERNS.items() if pattern.fullmatch(name))
        if _NOT_A_GENE.fullmatch(name)
        else GENE_EXPRESSION
        for name in names
    )


def log_other_features(var: pd.DataFrame, action: str) -> None:
    """Log the number of features of each type other than genes, with examples."""
    groups = pd.Series(var.index.astype(str)).groupby(get_feature_types(var))
    described = [
        f"{len(names):,} of type {key!r} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        for key, names in groups
        if key != GENE_EXPRESSION
    ]
    if described:
        logging.getLogger("skimpute").warning(
            f"{action}, as they are not genes: {'; '.join(described)}."
        )


def get_gene_indices(var: pd.DataFrame) -> Array:
    """Return the indices of the features that are genes, not antibodies, guides or summaries."""
    types = get_feature_types(var)
    genes = np.flatnonzero(types == GENE_EXPRESSION)
    if len(genes) == 0 and len(var):
        raise ValueError(
            f"There are no {GENE_EXPRESSION} features, only {', '.join(pd.unique(types)[:5])}."
        )
    return genes


def select_genome(path: Path, genomes: list[str], genome: str | None) -> str | None:
    """Return the genome that was asked for, or the only one."""
    if genome is None and len(genomes) > 1:
        raise ValueError(
            f"{path} holds the genomes {', '.join(genomes)}. Pick one with --genome "
            "(in Python, genome=)."
        )
    if genome is not None and genome not in genomes:
        raise ValueError(f"{path} has no genome {genome!r}; it has {', '.join(genomes) or 'none'}.")
    return genome or next(iter(genomes), None)
