"""Resolution of ``batch_key`` to the batch labels of an AnnData."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from skimpute.imputers import BatchLabels, encode_batches
from skimpute.io import get_barcode_batches

AUTO = "auto"
BARCODE_SUFFIX = "barcode suffix"
#: Words that make a column name mean a sample or a condition.
_BATCH_WORDS = frozenset(
    (
        "batch sample donor condition treatment patient subject individual replicate library "
        "lib lane channel run plate stim stimulation stimulated stimulus genotype timepoint "
        "disease sex gender experiment dataset study protocol chemistry assay mouse animal "
        "specimen participant dose cohort "
    ).split()
)
#: Complete names, without separators, whose words alone would not match.
_BATCH_NAMES = frozenset({"origident", "timepoint", "time", "day"})
#: Words that may accompany a batch word. Any other word, such as ``cluster``, ``type`` or
#: ``score``, can change the meaning, so the column is not used.
_NEUTRAL_WORDS = frozenset(
    (
        "id ids name names key label labels no nr num number index group status state orig "
        "original origin source seq sequencing prep processing experimental bio biological "
        "technical tech tag "
    ).split()
)
#: An automatic column needs this mean number of cells per value; a per-cell identifier has 1.
_MIN_CELLS_PER_BATCH = 10
_MAX_AUTOMATIC_BATCHES = 1000
MISSING_LABEL = "(missing)"


def resolve_batches(
    obs: pd.DataFrame, batch_key: str | Sequence[str] | None
) -> tuple[BatchLabels | None, list[str]]:
    """Return the batch labels, or ``None`` without batches, and the names of their sources."""
    if batch_key is None:
        return None, []
    if isinstance(batch_key, str) and batch_key == AUTO:
        frame = _find_batch_columns(obs)
        if frame.shape[1]:
            described = ", ".join(f"{name!r} ({frame[name].nunique()} values)" for name in frame)
            logging.getLogger("skimpute").warning(
                f"Keeping the differences between batches in {described}; --batch-key none (in "
                "Python, batch_key=None) switches this off."
            )
    else:
        keys = list(dict.fromkeys([batch_key] if isinstance(batch_key, str) else batch_key))
        for key in keys:
            _check_column(obs, key)
        frame = obs[keys]
    return encode_batches(frame, len(obs)) if frame.shape[1] else None, list(frame)


def _check_column(obs: pd.DataFrame, key: str) -> None:
    if key not in obs:
        raise ValueError(f"batch_key={key!r} not found; obs has the columns {list(obs)}.")
    n_values = len(encode_batches(obs[key], len(obs), f"batch_key={key!r}").levels[0])
    if n_values > (limit := max(len(obs) // 3, 2)):
        raise ValueError(
            f"batch_key={key!r} has {n_values:,} unique values for {len(obs):,} cells; "
            f"expected at most {limit:,}. Name a column of samples or conditions."
        )


def is_batch_name(name: object) -> bool:
    """Return whether a column name means a sample or a condition."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower())
    joined = "".join(words)
    if (
        joined in _BATCH_NAMES
        or re.sub("(id|name|s|es)$", "", joined) in _BATCH_WORDS | _BATCH_NAMES
        or joined in _BATCH_WORDS
    ):
        return True
    return bool(_BATCH_WORDS.intersection(words)) and set(words) <= _BATCH_WORDS | _NEUTRAL_WORDS


def _find_batch_columns(obs: pd.DataFrame) -> pd.DataFrame:
    """Return the usable columns, without duplicates, or else the suffixes of the barcodes."""
    limit = min(len(obs) // _MIN_CELLS_PER_BATCH, _MAX_AUTOMATIC_BATCHES)
    columns: dict[str, Any] = {}

    def add_column(name: str, values: pd.Series) -> None:
        labels = values.astype(str).astype(object).mask(values.isna(), MISSING_LABEL).to_numpy()
        codes = pd.factorize(labels)[0]
        is_duplicate = any(
            np.array_equal(codes, pd.factorize(other)[0]) for other in columns.values()
        )
        n_combinations = len(pd.DataFrame({**columns, name: labels}).drop_duplicates())
        if codes.any() and not is_duplicate and n_combinations <= limit:
            columns[name] = labels

    candidates = [(str(name), values) for name, values in obs.items() if is_batch_name(name)]
    for name, values in sorted(
        candidates, key=lambda item: item[1].astype(str).nunique(dropna=False)
    ):
        add_column(name, values)
    if not columns:
        add_column(BARCODE_SUFFIX, pd.Series(get_barcode_batches(obs.index)))
    return pd.DataFrame(columns)
