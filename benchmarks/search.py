"""Does a search pick the setting that is really best, and rank the settings as a table does?"""

import sys

import numpy as np
from scipy.stats import spearmanr

from benchmarks.common import load_dataset, print_table
from skimpute.metrics import held_out_silhouette_scorer
from tests.search_grid import build_settings, run_grid_search

_MAX_CELLS = 1200


def _measure_search(name, seed):
    X, labels = load_dataset(name)
    rows = np.sort(np.random.default_rng(seed).permutation(len(labels))[:_MAX_CELLS])
    counts = X[rows][:, X[rows].getnnz(axis=0) >= 10]
    table = run_grid_search(counts, labels[rows], seed)
    # These are the scores of `compare`, which gives the scorer all cells.
    scores = [held_out_silhouette_scorer(setting, counts) for setting in build_settings(seed)]
    ari, pick = table["ari"], table["is_pick"].idxmax()
    row = {
        "Data": name,
        "Seed": seed,
        "Rank correlation with a table": spearmanr(table["score"], scores).statistic,
        "Pick": pick,
        "Its ARI": ari[pick],
        "Unimputed": ari["unimputed"],
        "Best": ari.max(),
    }
    print(row, file=sys.stderr, flush=True)
    return row


def run_picks():
    names = ("darmanis", "pbmc3k", "kang_ifnb", "worm_neuron")
    # The scorer's statistic was selected on the seeds 0 to 2.
    print_table([_measure_search(name, seed) for seed, name in enumerate(names, 10)])
