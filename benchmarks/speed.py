"""Time and peak memory of every method through every interface, beside MAGIC, in one run.

All timings but those of ``cold`` are warm: the process has already run on a few hundred cells.
``interfaces`` takes about 15 minutes, 12 GB of memory, and 10 GB in the directory for temporary
files.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import anndata
import numpy as np
import pandas as pd

from benchmarks import peers
from benchmarks.common import N_RUNS, load_dataset, print_table, run_parts
from benchmarks.measure import measure, run_in_subprocess, time_command
from benchmarks.resampling import resample_cells
from benchmarks.simulation import AtlasSimulator

METHODS = ("tsimpute", "cpari", "stacking")
SIZES = (300, 3000, 30_000, 100_000)
#: Above these, MAGIC's default and approximate solvers take many minutes.
MAGIC_LIMITS = {"exact": 10_000, "approximate": 30_000}


def _build_interface_calls(method, adata, path):
    from sklearn.model_selection import GridSearchCV
    from sklearn.pipeline import make_pipeline

    import skimpute
    from skimpute.cli import main
    from skimpute.metrics import held_out_silhouette_scorer

    imputer = skimpute.imputers.METHODS[method](random_state=0)
    if adata.n_obs == SIZES[0]:
        # Only inputs above max_cells are sampled, so this warms up the sampler.
        type(imputer)(max_cells=200).fit(adata.X)
    search = GridSearchCV(imputer, {}, scoring=held_out_silhouette_scorer, cv=2, refit=False)
    output = path.with_name("out.h5ad")

    def run_command():
        main(["impute", str(path), "-o", str(output), "--method", method, "--quiet"])
        return output

    def impute_adata():
        skimpute.impute(adata, imputer)
        return adata.layers.pop("imputed")

    return {
        "estimator": lambda: imputer.fit_transform(adata.X),
        "Pipeline": lambda: make_pipeline(imputer, skimpute.LogNormalizer()).fit_transform(adata.X),
        "search": lambda: search.fit(adata.X),
        "AnnData": impute_adata,
        "command": run_command,
    }


def _iterate_calls(method, path):
    adata = anndata.read_h5ad(path)
    if method in MAGIC_LIMITS:
        yield "estimator", partial(peers.run_magic, adata.X, method)
        return
    for name, call in _build_interface_calls(method, adata, path).items():
        if name == "command":
            del adata.X
        yield name, call


def _time_interfaces(method, size, directory):
    """Return each interface's seconds and memory; short runs give the median of three."""
    results = {}
    for cells, repeats in ((SIZES[0], 1), (size, 3 if size <= 3000 else 1)):
        for name, call in _iterate_calls(method, directory / f"{cells}.h5ad"):
            runs = []
            for _ in range(repeats):
                runs.append(measure(call))
                (directory / "out.h5ad").unlink(missing_ok=True)
            results[cells, name] = np.median(runs, axis=0)
    return {name: values for (cells, name), values in results.items() if cells == size}


def run_interfaces():
    rows, atlas = {}, AtlasSimulator()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for size in SIZES:
            atlas.write(Path(temporary_directory, f"{size}.h5ad"), size)
            for method in (*METHODS, *(m for m, limit in MAGIC_LIMITS.items() if size <= limit)):
                label = method if method in METHODS else f"MAGIC {method}"
                for name, (seconds, memory) in run_in_subprocess(
                    _time_interfaces, method, size, Path(temporary_directory)
                ).items():
                    row = rows.setdefault((method, name), {"Method": label, "Interface": name})
                    row[f"{size:,}"] = f"{seconds:.1f} s, {memory:.1f} GB"
                    print(size, label, name, row[f"{size:,}"], file=sys.stderr, flush=True)
    columns = ["Method", "Interface", *(f"{size:,}" for size in SIZES)]
    print_table(
        "Warm time and peak memory, by cells",
        pd.DataFrame(rows.values(), columns=columns).fillna(""),
    )


def _warm_up(run, X):
    measure(run, X[:400][:, X[:400].getnnz(axis=0) > 0])


def _compare_with_magic(title, X):
    """Both sides alternate in this process, and each one's fastest warm run counts."""
    from skimpute.imputers import METHODS

    runs = {"MAGIC": partial(peers.run_magic, solver="approximate")}
    for method, estimator_class in METHODS.items():
        runs[method] = estimator_class(random_state=0).fit_transform
        # Only inputs above max_cells are sampled, so this warms up the sampler.
        measure(estimator_class(max_cells=200).fit_transform, X[:400])
    _warm_up(runs["MAGIC"], X)
    seconds = np.min([[measure(run, X)[0] for run in runs.values()] for _ in range(N_RUNS)], axis=0)
    print_table(
        title,
        {"Method": list(runs), "Seconds": seconds, "Speedup over MAGIC": seconds[0] / seconds},
    )


def run_resampled():
    for size in (3000, 10_000):
        _compare_with_magic(f"{size:,} resampled cells", resample_cells(size))


def run_large():
    _compare_with_magic("50,000 resampled cells", resample_cells(50_000))


def run_real():
    _compare_with_magic("kang_donors_6k", load_dataset("kang_donors_6k", min_cells=10)[0])


def _time_thread_counts(method):
    """Return the seconds of pairs of consecutive runs, with one thread and with two."""
    from skimpute.imputers import METHODS

    X = resample_cells(10_000)
    measure(METHODS[method](max_cells=200).fit_transform, X[:400])
    runs = [METHODS[method](random_state=0, n_jobs=n_jobs).fit_transform for n_jobs in (1, 2)]
    return np.array([[measure(run, X)[0] for run in runs] for _ in range(N_RUNS)])


def run_cores():
    rows = []
    for method in METHODS:
        one, two = run_in_subprocess(_time_thread_counts, method).T
        # The fastest runs can fall in periods of unequal load, and then give a ratio above 2.
        speedup = np.median(one / two)
        rows.append(
            {
                "Method": method,
                "n_jobs=1": np.median(one),
                "n_jobs=2": np.median(two),
                "Speedup": speedup,
                "Range": f"{min(one / two):.2f} to {max(one / two):.2f}",
                "Serial fraction": 2 / speedup - 1,
            }
        )
    print_table("10,000 resampled cells, in seconds", rows)


def _build_authors_network():
    from skimpute import BlockAutoencoder

    layers = (1000, 1000, 4000, 2000, 500, 10, 4000, 1000, 1000)
    network = BlockAutoencoder(layers, n_components=None, max_genes=None, batch_norm=True)
    return network.set_params(learning_rate=1e-4, batch_size=256, patience=None)


def run_gpu():
    import torch

    from skimpute import BlockAutoencoder, CPARIImputer, datasets

    if not torch.cuda.is_available():
        return print("gpu: there is no CUDA device here.", file=sys.stderr)
    X, rows = datasets.make_counts(3000, 2000, 5, setting="uniform", random_state=0).counts, []
    authors = _build_authors_network().set_params(max_epochs=10)
    for name, network in {"default": BlockAutoencoder(), "authors', 10 epochs": authors}.items():
        row, fills = {"Network": name}, []
        for device in ("cpu", "cuda"):
            imputer = CPARIImputer(smoother=network.set_params(device=device), random_state=0)
            fills.append((imputer.fit_transform(X) - X).toarray().ravel())
            row[f"{device}, s"] = measure(imputer.fit_transform, X)[0]
        rows.append(row | {"r between the fills": f"{np.corrcoef(fills)[0, 1]:.5f}"})
    return print_table(f"CPARIImputer on {torch.cuda.get_device_name()}", rows)


def run_cold():
    rows = [{"Command": "--help", "New process": time_command("--help")}]
    with tempfile.TemporaryDirectory() as temporary_directory:
        AtlasSimulator().write(path := Path(temporary_directory, "in.h5ad"), 300)
        for method in METHODS:
            options = ["-o", Path(temporary_directory, "out.h5ad"), "--force", "--method", method]
            run = partial(
                time_command,
                "impute",
                path,
                *options,
                NUMBA_CACHE_DIR=f"{temporary_directory}/{method}",
            )
            rows.append(
                {
                    "Command": method,
                    "First ever": run(),
                    "New process": np.median([run() for _ in range(3)]),
                }
            )
    print_table("Cold starts on 300 cells, in seconds", rows)


if __name__ == "__main__":
    run_parts([run_resampled, run_large, run_real, run_cores, run_interfaces, run_gpu, run_cold])
