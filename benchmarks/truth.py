"""Every method on deep counts that were thinned, judged by the molecules that it did not see."""

import sys

import pandas as pd

from benchmarks.common import SEEDS, print_table
from benchmarks.comparison import list_methods
from skimpute import StackingDenoiser
from tests.helpers import to_array
from tests.measures import TRUTH_SETS, compute_truth_measures, split_deep_counts


def _iter_rows(name, seed):
    shallow, deep, adata = split_deep_counts(name, seed)
    all_genes = StackingDenoiser(false_discovery_rate=1, keep_zeros=False, random_state=seed)
    for method, function in {
        "Denoiser, all genes": all_genes.fit_transform,
        **list_methods(seed),
    }.items():
        measures = compute_truth_measures(shallow, deep, adata, to_array(function(shallow)))
        print(name, seed, method, measures, file=sys.stderr, flush=True)
        yield {"Data": name, "Method": method, **measures}


def run_truth():
    table = pd.DataFrame(
        [row for name in TRUTH_SETS for seed in SEEDS for row in _iter_rows(name, seed)]
    )
    print_table(table.groupby(["Data", "Method"], sort=False).mean().reset_index())


if __name__ == "__main__":
    run_truth()
