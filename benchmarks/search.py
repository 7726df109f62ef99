"""Does a search pick the setting that is really best, and how long does it take?"""

import tempfile
import warnings

import numpy as np
import pandas as pd
from sklearn.model_selection import GridSearchCV, KFold

from benchmarks.common import SEEDS, load_dataset, print_table, run_parts
from benchmarks.measure import measure
from skimpute import TsImputer
from skimpute.datasets import make_counts
from skimpute.metrics import held_out_silhouette_scorer
from tests.measures import UMI_SETS
from tests.search_grid import SIMULATIONS, run_grid_search


def _summarize_pick(name, table):
    pick, best = table["is_pick"].idxmax(), table["ari"].idxmax()
    ari = table["ari"]
    return {
        "Data": name,
        "Picked": pick,
        "Its ARI": ari[pick],
        "Best": best,
        "Best ARI": ari[best],
        "Unimputed": ari["unimputed"],
    }


def run_simulations():
    rows = []
    for name, options in SIMULATIONS.items():
        for seed in SEEDS:
            X, _, groups = make_counts(**options, random_state=seed)
            rows.append(_summarize_pick(f"{name}, seed {seed}", run_grid_search(X, groups, seed)))
    print_table("What the search picks: simulations", rows)


def run_real():
    rows = []
    for name in [
        "darmanis",
        "ting",
        "lps_timecourse",
        *UMI_SETS,
        "cite_pbmc",
        "kang_donors_6k",
        "pig_airway_7donors",
    ]:
        X, labels = load_dataset(name)
        # The scorer's statistic was selected on the seeds 0 to 2.
        for seed in range(10, 10 + len(SEEDS)):
            selected = np.sort(np.random.default_rng(seed).permutation(len(labels))[:1200])
            counts = X[selected][:, X[selected].getnnz(axis=0) >= 10]
            table = run_grid_search(counts, labels[selected], seed)
            rows.append(_summarize_pick(f"{name}, seed {seed}", table))
    print_table(
        "What the search picks: real data, at most 1,200 cells", table := pd.DataFrame(rows)
    )
    is_wrong = table["Picked"].isin(["collapser", "constant"]) | (
        table["Its ARI"] < table["Unimputed"] - 0.02
    )
    print_table(
        "Summary",
        [
            {
                "Searches": len(table),
                "Wrong picks": is_wrong.sum(),
                "ARI below the best": (table["Best ARI"] - table["Its ARI"]).mean(),
            }
        ],
    )


def run_timing():
    X, _ = load_dataset("pbmc3k")
    TsImputer().fit(X[:300])
    grid = {"smoother__n_passes": [1, 3, 10], "smoother__n_neighbors": [None, 5, 10, 20]}
    folds, row = KFold(3, shuffle=True, random_state=0), {}
    with tempfile.TemporaryDirectory() as cache_directory:
        for name, memory in {"Search": None, "Search with memory": cache_directory}.items():
            imputer = TsImputer(memory=memory, random_state=0)
            search = GridSearchCV(imputer, grid, scoring=held_out_silhouette_scorer, cv=folds)
            row[name] = measure(search.fit, X)[0]
    print_table("12 settings of the smoother, 3 folds, pbmc3k, in seconds", [row])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts([run_simulations, run_real, run_timing])
