"""The accuracy figures of docs/benchmarks.md, as means over three seeds."""

import warnings

import numpy as np

from benchmarks import peers
from benchmarks.common import SEEDS, load_dataset, print_table, run_parts
from skimpute import StackingDenoiser, metrics
from skimpute.adapters._methods import METHODS
from skimpute.datasets import make_counts
from skimpute.model_selection import PooledBaseline, split_molecules
from tests.helpers import compute_log_fold_change, make_rare_population
from tests.measures import UMI_SETS


def run_molecules():
    rows = []
    for name in UMI_SETS:
        X, _ = load_dataset(name, min_cells=10)
        gains = {}
        for seed in SEEDS:
            kept, held = split_molecules(X, random_state=seed)
            results = {"stacking": StackingDenoiser(random_state=seed).fit_transform(kept)}
            plain = StackingDenoiser(keep_zeros=False, random_state=seed)
            results["keep_zeros=False"] = plain.fit_transform(kept)
            if seed == 0:
                results["baseline"] = PooledBaseline().fit_transform(kept)
                results["MAGIC"], results["MAGIC, linear"] = peers.compute_magic_counts(kept)
            for method, result in results.items():
                gains.setdefault(method, []).append(metrics.molecule_gain(kept, held, result))
        rows.append({"Data": name, **{method: np.mean(values) for method, values in gains.items()}})
    print_table("Molecule gain, in millinats", rows)


def run_clustering():
    rows = []
    for name in UMI_SETS:
        X, labels = load_dataset(name)
        row = {"Data": name, "unimputed": metrics.kmeans_ari(X, labels)}
        for method, estimator_class in METHODS.items():
            values = []
            for seed in SEEDS:
                out = estimator_class(random_state=seed).fit_transform(X)
                values.append([metrics.kmeans_ari(out, labels), out.sum() / X.sum()])
            row[method], total = np.mean(values, axis=0)
            if method != "stacking":
                row[f"{method} total"] = total
        rows.append(row)
    print_table("K-means ARI, and total counts over those observed", rows)


def run_structure():
    rows = []
    for method, estimator_class in METHODS.items():
        pairs, kept = [], []
        for seed in SEEDS:
            X = make_counts(1500, 2000, setting="unstructured", random_state=seed).counts
            pairs.append(
                metrics.false_pairs(X, estimator_class(random_state=seed).fit_transform(X))
            )
            X, rare, markers = make_rare_population(3000, 0.01, seed=seed)
            out = estimator_class(random_state=seed).fit_transform(X)
            kept.append(
                compute_log_fold_change(out, rare, markers)
                / compute_log_fold_change(X, rare, markers)
            )
        rows.append(
            {"Method": method, "False pairs, %": 100 * max(pairs), "Fold change kept": min(kept)}
        )
    print_table("Worst of three seeds: false pairs in noise, and markers of a 1% population", rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts([run_molecules, run_clustering, run_structure])
