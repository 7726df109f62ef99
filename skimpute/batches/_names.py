"""What the name of a column suggests, where the table and the counts leave its role open."""

import re

#: The kinds of name. The first three are units, from the most to the least biological.
DONOR, SAMPLE, LIBRARY, QUANTITY, VARIABLE, ANNOTATION, UNKNOWN = range(7)
_WORDS = {
    DONOR: "donor patient subject individual mouse animal participant",
    SAMPLE: "sample specimen replicate origident hashtag hto hash",
    LIBRARY: "batch library lib lane channel run plate pool chip flowcell technical tech",
    QUANTITY: "age dose dosage concentration time timepoint hour day week month year bmi",
    VARIABLE: (
        "condition treatment stim stimulation stimulated stimulus genotype disease sex gender "
        "experiment dataset study protocol chemistry assay cohort perturbation perturbed knockout "
        "knockdown guide grna sgrna crispr drug compound inhibitor infection diagnosis diagnoses "
        "tissue organ region site arm diet strain visit"
    ),
    ANNOTATION: (
        "cluster clustering subcluster leiden louvain kmeans snn res metacell celltype subtype "
        "annotation annot lineage predicted prediction score phase pseudotime doublet scrublet qc "
        "outlier count ncount nfeature ngene numi umi read depth pct percent fraction mt mito ribo "
        "entropy confidence prob probability"
    ),
}
_KINDS = {word: kind for kind, words in _WORDS.items() for word in words.split()}
#: Words that do not change the meaning of a name.
_IDENTIFIER_WORDS = frozenset(
    "id name key no nr num number index orig original seq sequencing prep processing experimental "
    "bio biological tag call at in h hr um nm".split()
)
#: Words that make a unit's name mean one of its properties, and alone mean a cell's annotation.
_PROPERTY_WORDS = frozenset("label type class ident identity state status source origin".split())
_NEUTRAL_WORDS = _IDENTIFIER_WORDS | _PROPERTY_WORDS | {"group", "target", "gene"}


def _split_name(name: object) -> set[str]:
    """Return the lower-case words of a column name, in the singular."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", re.sub("(?i)sgrna", " sgrna ", str(name))).lower()
    text = re.sub(r"(cell|time|orig|flow)[^a-z]*(type|point|ident|cell)", r"\1\2", text)
    words = set()
    for word in re.findall(r"[a-z]+", text):
        stems = [
            word,
            *(re.sub(f"{suffix}$", "", word) for suffix in ("s", "es", "ids?", "names?")),
        ]
        stems.append(re.sub("ies$", "y", word))
        words.add(next((stem for stem in stems if stem in _KINDS or stem in _NEUTRAL_WORDS), word))
    return words


def classify_name(name: object) -> int:
    """Return the kind of a column name. A word that is not known can change its meaning."""
    words = _split_name(name)
    kinds = {_KINDS[word] for word in words if word in _KINDS}
    if ANNOTATION in kinds or (not kinds and words & _PROPERTY_WORDS and words <= _NEUTRAL_WORDS):
        return ANNOTATION
    if not kinds or not words <= {*_KINDS, *_NEUTRAL_WORDS}:
        return UNKNOWN
    if QUANTITY in kinds:
        return QUANTITY
    if VARIABLE in kinds or words & (_NEUTRAL_WORDS - _IDENTIFIER_WORDS - {"label"}):
        return VARIABLE
    return max(kinds)


def is_design_name(name: object) -> bool:
    """Return whether a column name means a unit or a variable of the design."""
    return classify_name(name) < ANNOTATION


def mentions_library(name: object) -> bool:
    """Return whether a name has a word for a technical batch, as ``10x_run_date`` does."""
    return any(_KINDS.get(word) == LIBRARY for word in _split_name(name))
