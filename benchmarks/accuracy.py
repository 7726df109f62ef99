"""The accuracy figures of docs/benchmarks.md, as means over three seeds."""

from functools import partial

import numpy as np

from benchmarks.common import SEEDS, average_seeds, load_dataset, print_table
from skimpute import StackingDenoiser, metrics
from skimpute.adapters import METHODS
from skimpute.model_selection import PooledBaseline, split_molecules
from tests.measures import UMI_SETS


def _measure_gains(X, seed):
    kept, held = split_molecules(X, random_state=seed)
    estimators = {"Denoiser": StackingDenoiser(random_state=seed), "Baseline": PooledBaseline()}
    return {
        name: metrics.molecule_gain(kept, held, e.fit_transform(kept))
        for name, e in estimators.items()
    }


def run_molecules():
    print_table(
        [
            {"Data": name, **average_seeds(partial(_measure_gains, load_dataset(name, 10)[0]))}
            for name in UMI_SETS
        ]
    )


def run_clustering():
    rows = []
    for name in UMI_SETS:
        X, labels = load_dataset(name)
        row = {"Data": name, "unimputed": metrics.kmeans_ari(X, labels)}
        for method, estimator_class in METHODS.items():
            values = []
            for seed in SEEDS:
                out = estimator_class(random_state=seed).fit_transform(X)
                values.append([metrics.kmeans_ari(out, labels, n_seeds=1), out.sum() / X.sum()])
            row[method], total = np.mean(values, axis=0)
            if method != "stacking":
                row[f"{method} total"] = total
        rows.append(row)
    print_table(rows)
