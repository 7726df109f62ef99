"""The conclusion from a table of measures, in plain words."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from skimpute.adapters import METHODS
from skimpute.metrics import MAX_NULL_RATE, MAX_PAIR_LEAK, TOO_FEW_PAIRS

#: The least margin over every control that counts as a gain: 1% per molecule, or 2% of the error.
_MIN_SCORE_MARGIN = {"molecule_gain": 10, "masking_gain": 0.02}
#: A smaller difference in ARI is within the variation of k-means.
_MIN_ARI_DIFFERENCE = 0.03
NO_STRUCTURE = (
    "Do not impute: the cells show no structure beyond depth and noise, so no cell predicts "
    "another."
)


class Advice(NamedTuple):
    """The best method, whether it is recommended, and the explanation."""

    method: str
    is_recommended: bool
    text: str


def list_failures(row: pd.Series) -> list[str]:
    """Return the negative controls that a row of measures fails, in words."""
    failures = []
    if row["null_genes"] > MAX_NULL_RATE:
        failures.append(
            f"makes {row['null_genes']:.0%} of pure-noise genes differ between cell types"
        )
    if row["pair_leak"] > MAX_PAIR_LEAK:
        failures.append(
            f"spreads {row['pair_leak']:.0%} of the markers into cell types that lack them"
        )
    return failures


def build_advice(table: pd.DataFrame, score: str, *, has_structure: bool) -> Advice:
    """Recommend the best method that beats every control and passes the negative controls."""
    table = table.set_index("method")
    methods = table.loc[list(METHODS)].sort_values(score, ascending=False)
    control = table.drop(list(METHODS))[score].idxmax()
    margins = methods[score] - table.loc[control, score]
    helpful = methods.index[margins > np.maximum(methods[f"{score}_std"], _MIN_SCORE_MARGIN[score])]
    hidden = "held-out molecules" if score == "molecule_gain" else "hidden counts"
    if not has_structure:
        return Advice(methods.index[0], False, NO_STRUCTURE)
    if helpful.empty:
        return Advice(
            methods.index[0],
            False,
            f"Do not impute: no method predicts {hidden} clearly better than the control "
            f"'{control}'.",
        )
    failures = {name: list_failures(table.loc[name]) for name in helpful}
    best = next((name for name in helpful if not failures[name]), None)
    conflicts = [
        f"{name} predicts {hidden} {'better' if best else 'well'}, but "
        f"{' and '.join(failures[name])}"
        for name in itertools.takewhile(lambda name: name != best, helpful)
    ]
    if best is None:
        text = (
            "Do not impute for comparisons between cell types: every method that helps also "
            "invents differences."
        )
    elif score == "molecule_gain":
        text = (
            f"Use --method {best}: it predicts which genes the {hidden} belong to "
            f"{np.expm1(margins[best] / 1000):.1%} better than the best control, on a sample."
        )
    else:
        text = (
            f"Use --method {best}: it removes {margins[best]:.0%} more of the error at {hidden} "
            "than any control."
        )
    if best is not None and "ari" in table:
        ari = table.loc[[*METHODS, "unimputed"], "ari"]
        if ari.max() > ari[best] + _MIN_ARI_DIFFERENCE:
            conflicts.append(
                f"clusters match your labels better with '{ari.idxmax()}' (ARI {ari.max():.2f} "
                f"against {ari[best]:.2f})"
            )
    if best is not None and np.isnan(table.loc[best, "pair_leak"]):
        text += f" {TOO_FEW_PAIRS}."
    if conflicts:
        text += f" The measures disagree: {'; '.join(conflicts)}."
    return Advice(best or methods.index[0], best is not None, text)
