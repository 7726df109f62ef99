"""Resolution of ``batch_key`` to columns of ``obs``, by their names and by the data."""

import logging
import re
from collections.abc import Callable, Sequence
from operator import call

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score

from skimpute.batches import MAX_FLOAT_CATEGORIES, encode_batches, is_numeric_column
from skimpute.io import get_barcode_batches
from skimpute.preprocessing import compute_log_pca, log_normalize, rank_by_vst
from skimpute.utils import (
    CSR,
    Array,
    PCAProjection,
    compute_majority_vote,
    compute_row_totals,
    find_nearest_neighbors,
    get_column,
    hash_rows,
    map_in_threads,
    use_threads,
)

AUTO = "auto"
BARCODE_SUFFIX = "barcode suffix"
MISSING_LABEL = "(missing)"
#: Words that make a column name mean a replicate of a condition: a biological or a technical one.
_SAMPLE_WORDS = frozenset(
    "sample donor patient subject individual replicate mouse animal specimen "
    "participant origident".split()
)
_LIBRARY_WORDS = frozenset("batch library lib lane channel run plate pool hashtag hto hash".split())
#: Words that make it mean a quantity, whose integers are no codes.
_QUANTITY_WORDS = frozenset(
    "age dose dosage concentration time timepoint hour day week month year bmi".split()
)
_DESIGN_WORDS = (
    _SAMPLE_WORDS
    | _LIBRARY_WORDS
    | _QUANTITY_WORDS
    | frozenset(
        (
            "condition treatment stim stimulation stimulated stimulus genotype disease sex gender "
            "experiment dataset study protocol chemistry assay cohort perturbation perturbed "
            "knockout knockdown guide grna sgrna crispr drug compound inhibitor infection "
            "diagnosis diagnoses tissue organ region site arm diet strain visit"
        ).split()
    )
)
#: Words that may accompany a design word. Any other word can change the meaning.
_NEUTRAL_WORDS = frozenset(
    (
        "id name key label no nr num number index group status state orig original origin source "
        "seq sequencing prep processing experimental bio biological technical tech tag type target "
        "gene identity call at in h hr um nm"
    ).split()
)
#: Words of a clustering, a cell type, a quality measure or a score, which follow from the counts.
_DERIVED_WORDS = frozenset(
    (
        "cluster clustering subcluster leiden louvain kmeans snn res metacell celltype subtype "
        "annotation annot lineage predicted prediction score phase pseudotime doublet scrublet qc "
        "outlier count ncount nfeature ngene numi umi read depth pct percent fraction mt mito ribo "
        "entropy confidence prob probability"
    ).split()
)
#: An automatic column needs this mean number of cells per value; a per-cell identifier has 1.
_MIN_CELLS_PER_LEVEL = 5
#: Integers under another name are codes only if they have at most this many values, or no gaps.
_MAX_INTEGER_CODES = 50
#: Below this agreement with a vote of each cell's neighbours, a column is no clustering. On real
#: data guides have 0.02 to 0.04, and clusterings 0.21 to 0.99.
_MAX_KAPPA = 0.2
#: Nor is it one below this agreement in the leading components, which hold the main cell types. A
#: condition that cuts across those has about 0, and is only partly kept by the embedding.
_MAX_LEADING_KAPPA, _N_LEADING_COMPONENTS = 0.1, 3
_N_VOTERS = 15
MAX_VOTING_CELLS = 2000


def resolve_named_batches(obs: pd.DataFrame, batch_key: str | Sequence[str]) -> pd.DataFrame:
    """Return the validated columns of an explicit ``batch_key``."""
    keys = list(dict.fromkeys([batch_key] if isinstance(batch_key, str) else batch_key))
    for key in keys:
        levels = encode_batches(
            get_column(obs, "batch_key", key), len(obs), f"batch_key={key!r}"
        ).levels[0]
        if len(levels) > (limit := max(len(obs) // 3, 2)) and not is_numeric_column(levels):
            raise ValueError(
                f"batch_key={key!r} has {len(levels):,} unique values for {len(obs):,} cells; "
                f"expected at most {limit:,}. Name a column of samples or conditions."
            )
    return obs[keys]


def split_name(name: object) -> set[str]:
    """Return the lower-case words of a column name, in the singular."""
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", re.sub("(?i)sgrna", " sgrna ", str(name))).lower()
    text = re.sub(
        r"(cell)[^a-z]*(type)|(time)[^a-z]*(point)|(orig)[^a-z]*(ident)",
        lambda m: "".join(filter(None, m.groups())),
        text,
    )
    known = _DESIGN_WORDS | _NEUTRAL_WORDS | _DERIVED_WORDS
    words = set()
    for word in re.findall(r"[a-z]+", text):
        stems = [
            word,
            *(re.sub(f"{suffix}$", "", word) for suffix in ("s", "es", "ids?", "names?")),
            re.sub("ies$", "y", word),
        ]
        words.add(next((stem for stem in stems if stem in known), word))
    return words


def is_batch_name(name: object) -> bool:
    """Return whether a column name means a design variable."""
    words = split_name(name)
    return bool(words & _DESIGN_WORDS) and words <= _DESIGN_WORDS | _NEUTRAL_WORDS


def list_replicate_columns(obs: pd.DataFrame) -> dict[str, pd.Series]:
    """Return the columns that mean samples, in order of preference.

    Biological units come before libraries. Among them the coarsest comes first, since the samples
    of one donor are not independent.
    """
    columns: dict[str, pd.Series] = {}
    for words in (_SAMPLE_WORDS, _LIBRARY_WORDS):
        names = [name for name in obs if is_batch_name(name) and split_name(name) & words]
        columns |= {name: obs[name] for name in sorted(names, key=lambda name: obs[name].nunique())}
    columns[BARCODE_SUFFIX] = pd.Series(get_barcode_batches(obs.index), obs.index)
    return {
        name: values
        for name, values in columns.items()
        if 1 < values.nunique() <= len(obs) // _MIN_CELLS_PER_LEVEL
    }


def is_nested(codes: Array, outer_codes: Array) -> bool:
    """Return whether ``codes`` is constant within each of the consecutive ``outer_codes``."""
    values = np.empty(outer_codes.max() + 1, codes.dtype)
    values[outer_codes] = codes
    return bool((values[outer_codes] == codes).all())


class BatchSelection:
    """The choice of ``batch_key="auto"``.

    The constructor takes the columns that are design variables by their name, or constant within
    such a column. `decide_by_counts` decides on the other categorical ones.

    Attributes
    ----------
    columns : dict of str to ndarray
        The columns that were taken: text, or floats for a numeric covariate.
    skipped : dict of str to str
        The reason for each categorical column that was not.
    """

    def __init__(self, obs: pd.DataFrame) -> None:
        self.columns: dict[str, Array] = {}
        self.skipped: dict[str, str] = {}
        self._codes: dict[str, Array] = {}
        self._limit = len(obs) // _MIN_CELLS_PER_LEVEL
        self._undecided: dict[str, pd.Series] = {}
        others = {}
        for name, values in obs.items():
            if is_batch_name(name):
                self._take(str(name), values, is_quantity=bool(split_name(name) & _QUANTITY_WORDS))
            else:
                others[str(name)] = values
        self._take(BARCODE_SUFFIX, pd.Series(get_barcode_batches(obs.index)), is_quantity=False)
        self.skipped.pop(BARCODE_SUFFIX, None)
        named = [
            self._codes[name] for name, values in self.columns.items() if values.dtype == object
        ]
        for name, values in others.items():
            if (codes := _factorize(values)) is None or not codes.any():
                continue
            if split_name(name) & _DERIVED_WORDS:
                if _is_categorical(values, codes):
                    self.skipped[name] = (
                        "named as a clustering, cell type, quality measure or score"
                    )
            elif any(is_nested(codes, outer) for outer in named):
                self._take(name, values, is_quantity=values.dtype.kind == "f")
            elif _is_categorical(values, codes):
                if codes.max() < self._limit:
                    self._undecided[name] = values
                else:
                    self._take(name, values, is_quantity=False)

    def _take(self, name: str, values: pd.Series, *, is_quantity: bool) -> None:
        if (codes := _factorize(values)) is None or not codes.any():
            return
        is_fractional = values.dtype.kind == "f" and bool((values.dropna() % 1).any())
        if (
            values.dtype.kind in "iuf"
            and (is_quantity or is_fractional)
            and values.nunique() > MAX_FLOAT_CATEGORIES
        ):
            self.columns[name] = values.astype(float).fillna(values.median()).to_numpy()
        elif codes.max() >= self._limit:
            self.skipped[name] = (
                f"{codes.max() + 1:,} values, with under {_MIN_CELLS_PER_LEVEL} cells each"
            )
        elif equal := [
            other for other, known in self._codes.items() if np.array_equal(codes, known)
        ]:
            self.skipped[name] = f"the same groups as {equal[0]!r}"
        else:
            self.columns[name] = (
                values.astype(str).astype(object).mask(values.isna(), MISSING_LABEL).to_numpy()
            )
            self._codes[name] = codes

    def decide_by_counts(self, sample_cells: Callable[[], tuple[CSR, Array]]) -> None:
        """Take each undecided column that the counts cannot predict: smoothing would erase it.

        ``sample_cells`` returns some cells' counts and row indices.
        """
        if not self._undecided:
            return
        X, rows = sample_cells()
        with use_threads(None):
            voters = _find_voters(X)
        for name, values in self._undecided.items():
            codes = pd.factorize(values.iloc[rows], use_na_sentinel=False)[0]
            kappas = [_compute_vote_kappa(codes, neighbors) for neighbors in voters]
            kappa = max(kappas[:3])
            if kappa < _MAX_KAPPA or max(kappas[2:]) < _MAX_LEADING_KAPPA:
                self._take(name, values, is_quantity=False)
            else:
                self.skipped[name] = (
                    f"the counts predict it (kappa {kappa:.2f}), as they do a clustering"
                )

    def log_choice(self) -> None:
        """Log what was taken and what was not."""
        logger = logging.getLogger("skimpute")
        if self.columns:
            described = ", ".join(
                f"{name!r} "
                f"({f'{len(set(values)):,} values' if values.dtype == object else 'numeric'})"
                for name, values in self.columns.items()
            )
            logger.warning(
                f"Keeping the differences between batches in {described}; --batch-key none (in "
                f"Python, batch_key=None) switches this off."
            )
        if self.skipped:
            described = "; ".join(f"{name!r}: {reason}" for name, reason in self.skipped.items())
            logger.warning(
                f"Not used as batches: {described}. --batch-key (in Python, batch_key=) names the "
                f"columns."
            )


def _factorize(values: pd.Series) -> Array | None:
    """Return codes in the order of appearance, or ``None`` for unhashable values."""
    try:
        return np.asarray(pd.factorize(values, use_na_sentinel=False)[0])
    except TypeError:
        return None


def _is_categorical(values: pd.Series, codes: Array) -> bool:
    if values.dtype.kind == "f":
        return bool(codes.max() < MAX_FLOAT_CATEGORIES)
    if values.dtype.kind in "iu":
        return bool(codes.max() < _MAX_INTEGER_CODES or values.max() <= codes.max() + 1)
    return True


def _find_voters(X: CSR) -> list[Array]:
    """Return each cell's neighbours in two embeddings, by depth, and in leading components."""

    def compute_scaled_pca() -> Array:
        logs = log_normalize(X, 1e4)
        genes = np.sort(rank_by_vst(X, np.ones(X.shape[0]), 3)[:2000])
        return PCAProjection(logs, 30, 0, genes=genes, standardize=True).transform(logs)

    # Users cluster scaled or unscaled logs, and a quality flag follows the depth.
    embeddings = list(map_in_threads(call, [compute_scaled_pca, lambda: compute_log_pca(X)]))
    depth = np.log1p(np.column_stack([compute_row_totals(X), np.diff(X.indptr)]))
    spaces = [*embeddings, depth, *(points[:, :_N_LEADING_COMPONENTS] for points in embeddings)]
    keys = hash_rows(X)
    return [
        find_nearest_neighbors(points, points, _N_VOTERS, (keys, keys), None)[0]
        for points in spaces
    ]


def _compute_vote_kappa(codes: Array, neighbors: Array) -> float:
    if not codes.any():
        return 0.0
    return float(cohen_kappa_score(codes, compute_majority_vote(codes[neighbors])))
