"""The two papers' results, reproduced: the tables of docs/papers.md.

``table_1`` needs R with Seurat (Debian's r-cran-seurat).
"""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from sklearn.metrics import adjusted_rand_score

from benchmarks.common import SEEDS, get_data_path, load_dataset, print_table
from skimpute import CPARIImputer, TsImputer, metrics
from skimpute.datasets import make_counts
from skimpute.io import ResultStream
from skimpute.io.formats._tenx_writer import write_10x_mtx
from skimpute.model_selection import ablate
from skimpute.preprocessing import compute_log_pca
from tests.components.test_golden import compute_agreement, load_golden

LOUVAIN = "NetworkX Louvain partitioner"
TABLE_1 = {
    "full": (0.800, 0.553),
    "no smoother": (0.769, 0.500),
    "no detector": (0.464, 0.500),
    LOUVAIN: (0.554, 0.386),
    f"{LOUVAIN}, no smoother": (0.556, 0.388),
    f"{LOUVAIN}, no detector": (0.355, 0.432),
    "unimputed": (0.663, 0.388),
}


def _measure_recovery(imputers, *size, **options):
    values = []
    for seed in SEEDS:
        X, truth, _ = make_counts(*size, **options, random_state=seed)
        results = {
            name: estimator_class(random_state=seed).fit_transform(X)
            for name, estimator_class in imputers.items()
        }
        row = {}
        for unit, measure in (
            ("gene", metrics.gene_correlation),
            ("cell", metrics.cell_correlation),
        ):
            row |= {
                f"r per {unit}, {n}": measure(truth, Y) for n, Y in ({"raw": X} | results).items()
            }
        values.append(row | {"F1": metrics.dropout_f1(truth, X, results["ours"])})
        values[-1]["Specificity"] = metrics.dropout_specificity(truth, X, results["ours"])
    return pd.DataFrame(values).mean().to_dict()


def run_tsimpute_simulation():
    rows = [{"mid": m, **_measure_recovery({"ours": TsImputer}, dropout_mid=m)} for m in (3, 4, 5)]
    print_table(rows)


def run_agreement():
    rows = []
    for name in ("darmanis", "ting"):
        counts, arrays = load_golden(name)
        imputed = [
            TsImputer(random_state=seed).fit_transform(load_dataset(name)[0]) for seed in SEEDS
        ]
        values = [
            compute_agreement(counts, Y[:, arrays["gene_idx"]].toarray(), arrays["final"])
            for Y in imputed
        ]
        jaccard, r = np.mean(values, axis=0)
        rows.append(
            {"Data": name, "Jaccard index of filled entries": jaccard, "r of log1p values": r}
        )
    print_table(rows)


def run_table_1():
    columns = {}
    for i, name in enumerate(["darmanis", "ting"]):
        X, labels = load_dataset(name)
        with tempfile.TemporaryDirectory() as temporary_directory:
            directories = []

            def save_result(
                imputed, directories=directories, temporary_directory=temporary_directory
            ):
                directories.append(Path(temporary_directory, str(len(directories))))
                cells, genes = (pd.Index([f"n{j}" for j in range(n)]) for n in imputed.shape)
                names = anndata.AnnData(
                    obs=pd.DataFrame(index=cells), var=pd.DataFrame(index=genes)
                )
                write_10x_mtx(directories[-1], ResultStream(names, None, None, [{"X": imputed}]))
                return 0

            # R takes long to start, so it clusters all results in one go afterwards.
            table = ablate(TsImputer(), X, scoring=[], measures={"saved": save_result})
            subprocess.run(
                ["Rscript", Path(__file__).with_name("seurat.R"), *directories], check=True
            )
            values = [
                adjusted_rand_score(labels, np.loadtxt(f / "labels.txt")) for f in directories
            ]
        columns[name] = pd.Series(
            np.reshape(values, (len(table), -1)).mean(axis=1), table["method"]
        )
        columns[f"{name}, paper"] = pd.Series({row: ari[i] for row, ari in TABLE_1.items()})
    table = pd.DataFrame(columns).loc[table["method"]]
    print_table(table.rename_axis("Variant").reset_index())


def run_cpari_simulation():
    imputers = {"paper's loss": partial(CPARIImputer, discount=0), "ours": CPARIImputer}
    rows = [
        {
            "Dropout": f"{rate:.0%}",
            **_measure_recovery(imputers, 3000, 1500, 3, setting="uniform", dropout_rate=rate),
        }
        for rate in (0.3, 0.4, 0.5, 0.65, 0.8)
    ]
    large = _measure_recovery(imputers, 4000, 10_000, 8, setting="uniform", dropout_rate=0.8)
    print_table([*rows, {"Dropout": "80%, 8 groups", **large}])


def run_cpari_ablation():
    tables = []
    for rate in (0.3, 0.8):
        X, truth, _ = make_counts(
            3000, 1500, 3, setting="uniform", dropout_rate=rate, random_state=0
        )
        table = ablate(CPARIImputer(), X, truth=truth, scoring=[])
        columns = {
            "gene_correlation": "r per gene",
            "cell_correlation": "r per cell",
            "dropout_f1": "F1",
        }
        tables.append(
            table.set_index("method")[list(columns)]
            .rename(columns=columns)
            .add_prefix(f"{rate:.0%}: ")
        )
    print_table(pd.concat(tables, axis=1).rename_axis("Variant").reset_index())


def run_pseudotime():
    adata = anndata.read_h5ad(get_data_path("lps_timecourse"))
    hours = adata.obs["time"].astype(float)

    def compute_pos(counts):
        # The first component stands in for SCORPIUS; its direction is arbitrary.
        return abs(metrics.pseudotime_ordering_score(hours, compute_log_pca(counts)[:, 0]))

    row = {"unimputed": compute_pos(adata.X.astype(np.float32))}
    for estimator_class in (CPARIImputer, TsImputer):
        values = [
            compute_pos(estimator_class(random_state=seed).fit_transform(adata.X)) for seed in SEEDS
        ]
        row[estimator_class.__name__] = np.mean(values)
    print_table([row])
