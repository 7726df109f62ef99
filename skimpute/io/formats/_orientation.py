"""Deciding from their names whether a table's rows are genes or cells."""

import re
from collections.abc import Sequence

GENES, CELLS = 1, -1
_GENE = re.compile(
    r"ENS[A-Z]*[GT]\d{6,}.*|FBgn\d+|WBGene\d+|AT[1-5CM]G\d{5}.*|Y[A-P][LR]\d{3}[CW]|gene[-_. ]?\d+"
    r"|ERCC-\d+|MT-\w+|M?RP[LS]\d+[A-Z]?|SLC\d+A\d+|(ZNF|ZFP|TMEM|CCDC|LINC|KRT|CXCL|CCL|FAM)\d+[A-Z]?"
    r"|COL\d+A\d|S100A\d+|HLA-\w+|\w+RIK|GM\d{3,5}|C\d+ORF\d+|CD3[DEG]|CD79[AB]|CD74"
    r"|ACTB|GAPDH|MALAT1|B2M|LYZ|MS4A1|NKG7|XIST|A1BG|A2M|XKR4|TP53|VIM|EEF1A1|TMSB4X",
    re.IGNORECASE,
)
_CELL = re.compile(
    r"(.*[^A-Za-z])?[ACGT]{8,}([^A-Za-z].*)?|(GSM|SRR|ERR)\d{5,}.*"
    r"|(?i:(cell|barcode|sample|well|bc)[-_. ]?\d+.*)"
)
_GENE_LABEL = re.compile(r"gene|symbol|feature|ensembl|entrez|transcript", re.IGNORECASE)
_CELL_LABEL = re.compile(r"cell|barcode|sample|well", re.IGNORECASE)


def _classify_axis_names(names: Sequence[str]) -> int:
    """Return 1 if the names look like genes, -1 if like cells, and otherwise 0."""
    sample = names[:: len(names) // 5000 + 1]
    genes, cells = (sum(bool(p.fullmatch(name)) for name in sample) for p in (_GENE, _CELL))
    if cells >= 0.5 * len(sample):
        return -1
    return int(genes >= max(0.01 * len(sample), min(2, 0.3 * len(sample))))


def detect_orientation(
    columns: Sequence[str], annotations: dict[str, Sequence[str]]
) -> tuple[str, str] | None:
    """Return ``"rows"`` or ``"columns"`` and the reason, or ``None`` if the names do not settle it.

    ``annotations`` holds the text columns, by their headers.
    """
    row_votes = {_classify_axis_names(names) for names in annotations.values()} - {0}
    votes = row_votes | ({-_classify_axis_names(columns)} - {0})
    reason = "the names of its rows and columns"
    if not votes:
        label = next(iter(annotations), "")
        votes = {v for v, p in ((1, _GENE_LABEL), (-1, _CELL_LABEL)) if p.search(label)}
        reason = f"its header {label!r}"
    return ("columns" if votes == {1} else "rows", reason) if len(votes) == 1 else None


def classify_column(header: str, names: Sequence[str]) -> int:
    """Return `GENES`, `CELLS` or 0 for a list of names, by the names or else by their header."""
    is_gene, is_cell = bool(_GENE_LABEL.search(header)), bool(_CELL_LABEL.search(header))
    return _classify_axis_names(names) or is_gene - is_cell
