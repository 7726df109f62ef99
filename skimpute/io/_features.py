"""Which features are genes, and of which genome."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from skimpute.utils import Array

GENE_EXPRESSION = "Gene Expression"
_GENE_TYPES = ("gene expression", "gene_expression", "geneexpression", "gex", "rna", "mrna", "gene")
_MISSING_TYPES = ("", "nan", "none", "na", "<na>", "n/a")
#: Names of per-cell metadata, which tables mix with genes. None may be a gene symbol, as IDS is.
CELL_METADATA = re.compile(
    r"n_?(count|feature|gene|umi|read)s?([-_. ].+)?|(percent|pct|percentage|frac|fraction)[-_. ].+"
    r"|(log1p_|log10_?)?(total[-_. ]?(counts?|umis?|reads?|features|genes)|n_genes|n_counts).*"
    r"|.+[-_. ](ids?|scores?|clusters?|counts?|type|ratio|area|index|centroid|px)|.*_snn_res\..*"
    r"|(umap|tsne|t-sne|x_umap|x_tsne|x_pca)[-_. ]?\d+|pc_\d+|(center|centroid)_?[xyz].*|[xyz]"
    r"|fov|area|volume|width|height|orig[-_. ]ident|leiden|louvain|phase|clusters?|labels?|batch"
    r"|cell[-_. ]?types?|sample|donor|patient|condition|treatment|replicate|timepoint|sex|tissue"
    r"|plate|well|lane|pseudotime|doublet|size[-_. ]?factors?|library[-_. ]?size|sample[-_. "
    r"]?(tag|name)",
    re.IGNORECASE,
)
#: The feature type that a name implies.
_TYPE_PATTERNS = {
    "Antibody Capture": re.compile(
        r".*(\|pAbO|\(Ab\)|[-_.]TotalSeq[ABC]?|[-_]ADT)|(ADT|HTO)[-_].+", re.IGNORECASE
    ),
    "Summary": re.compile(
        r"__\w+|N_(unmapped|multimapping|noFeature|ambiguous)|no_feature|ambiguous|too_low_aQual"
        r"|not_aligned|alignment_not_unique|Unassigned_\w+",
        re.IGNORECASE,
    ),
    "Negative Control": re.compile(
        r"(NegPrb|NegControl|SystemControl|FalseCode|Negative\d|BLANK[-_]).*", re.IGNORECASE
    ),
    # Single letters are gene symbols in flies, and so are metadata only as columns of a table.
    "Cell Metadata": re.compile(f"(?!.$)({CELL_METADATA.pattern})", re.IGNORECASE),
}
_NOT_A_GENE = re.compile(
    "|".join(pattern.pattern for pattern in _TYPE_PATTERNS.values()), re.IGNORECASE
)


def get_feature_types(var: pd.DataFrame) -> Array:
    """Return each feature's type: from ``feature_types``, else from its name, else a gene."""
    types = np.full(len(var), GENE_EXPRESSION, object)
    names = [str(name) for name in var.index]
    for index in [index for index, name in enumerate(names) if _NOT_A_GENE.fullmatch(name)]:
        types[index] = next(
            key for key, pattern in _TYPE_PATTERNS.items() if pattern.fullmatch(names[index])
        )
    for column in {"feature_types", "feature_type"}.intersection(var.columns):
        declared = var[column].astype(object).map(str).str.strip()
        is_gene = declared.str.lower().isin(_GENE_TYPES).to_numpy()
        # In CELLxGENE files, feature_type holds the biotype of each gene.
        if column == "feature_types" or is_gene.any():
            is_missing = declared.str.lower().isin(_MISSING_TYPES).to_numpy()
            types = np.where(is_missing | is_gene, types, declared.to_numpy(object))
    return types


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
