"""Imputing on a local Dask cluster of two worker processes."""

import os
import signal

import anndata
import dask.array as da
import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from sklearn.model_selection import GridSearchCV

from skimpute import IDWSmoother, StackingDenoiser, TsImputer, impute
from skimpute._anndata import _dask_writer, plan_fit
from skimpute.adapters import METHODS
from skimpute.cli import main
from skimpute.metrics import molecule_scorer
from tests.helpers import assert_close, list_files, make_small_adata

pytestmark = [pytest.mark.xdist_group("cluster"), pytest.mark.slow]


@pytest.fixture(scope="module")
def cluster():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster:
        yield cluster


def run_on_cluster(cluster, directory, adata, *options):
    adata.write_zarr(directory / "in.zarr")
    paths = [str(directory / "in.zarr"), "-o", str(directory / "out.zarr")]
    main(
        [
            "impute",
            *paths,
            "--scheduler",
            cluster.scheduler_address,
            "--set",
            "max_cells=200",
            *options,
        ]
    )
    assert sorted(os.listdir(directory)) == ["in.zarr", "out.zarr"]
    return anndata.read_zarr(directory / "out.zarr")


@pytest.mark.parametrize("method", METHODS)
def test_cluster_gives_the_values_of_memory(cluster, tmp_path, method):
    adata = make_small_adata(501)
    out = run_on_cluster(cluster, tmp_path, adata, "--method", method)
    impute(adata, METHODS[method](max_cells=200))
    assert_close(out.layers["imputed"], adata.layers["imputed"])
    assert out.obs.equals(adata.obs)
    assert (out.X != adata.X).nnz == 0


def test_sparse_chunks_are_joined_across_chunks(tmp_path):
    files = [tmp_path / f"{i}.npy" for i in range(3)]
    for file, part in zip(files, np.split(np.arange(10), [4, 4]), strict=True):
        np.save(file, part)
    out = np.zeros(10, int)
    _dask_writer._concatenate_files(out, slice(2, 9), files, 2)
    assert out.tolist() == [0, 0, 2, 3, 4, 5, 6, 7, 8, 0]


def test_subset_of_genes(cluster, tmp_path):
    adata = make_small_adata(300)
    out = run_on_cluster(cluster, tmp_path, adata, "--genes", "gene4,gene1")
    impute(adata, StackingDenoiser(["gene4", "gene1"], max_cells=200))
    assert list(out.obsm["imputed"]) == ["gene4", "gene1"]
    assert_close(out.obsm["imputed"], adata.obsm["imputed"])


def test_each_worker_receives_the_model_once(cluster, tmp_path):
    log = tmp_path / "arrivals"

    class Announced(IDWSmoother):
        def __setstate__(self, state):
            if "donors_" in state:
                with log.open("a") as file:
                    print(os.getpid(), file=file)
            super().__setstate__(state)

    adata = make_small_adata(600)
    imputer = TsImputer("passthrough", repartitioner="passthrough", smoother=Announced())
    expected = impute(adata, imputer, copy=True).layers["imputed"]
    adata.X = da.from_array(adata.X, chunks=(20, -1), asarray=False)
    with Client(cluster) as client:
        impute(adata, imputer)
        log.write_text("")
        assert_close(adata.layers["imputed"].compute(), expected)
        arrivals = [log.read_text().split().count(str(p)) for p in client.run(os.getpid).values()]
    assert max(arrivals) == 1


def test_grid_search_on_the_dask_backend(cluster):
    search = GridSearchCV(
        StackingDenoiser(random_state=0),
        {"holdout": [0.1, 0.2]},
        scoring=molecule_scorer,
        cv=2,
        n_jobs=-1,
    )
    with Client(cluster), joblib.parallel_config(backend="dask"):
        assert search.fit(make_small_adata().X).best_score_ > 0


def test_killed_worker_changes_nothing(cluster, tmp_path, tmp_path_factory):
    marker = tmp_path_factory.mktemp("kill") / "killed"

    class DieOnce(WorkerPlugin):
        """Kills the first worker that has written a chunk, before the scheduler hears of it."""

        def transition(self, key, start, finish, **_):
            if finish == "memory" and str(key).startswith("skimpute-store"):
                try:
                    marker.touch(exist_ok=False)
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

    with Client(cluster) as client:
        client.register_plugin(DieOnce())
    adata = make_small_adata(600)
    out = run_on_cluster(cluster, tmp_path, adata, "--method", "tsimpute")
    impute(adata, METHODS["tsimpute"](max_cells=200))
    assert marker.exists()
    assert_close(out.layers["imputed"], adata.layers["imputed"])


@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_lost_cluster_ends_the_run_with_one_line(adata, run, monkeypatch, lost):
    from skimpute._anndata import _dask_client
    from skimpute.cli import _impute

    monkeypatch.setattr(_dask_client, "_LOST_TIMEOUT_SECONDS", 2)
    adata.write_zarr("in.zarr")
    with LocalCluster(
        n_workers=1, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None
    ) as cluster:

        def fit_after_loss(*arguments):
            cluster.sync(
                cluster.scheduler.close if lost == "scheduler" else cluster.workers[0].close
            )
            return plan_fit(*arguments)

        monkeypatch.setattr(_impute, "plan_fit", fit_after_loss)
        result = run(f"impute in.zarr -o out.zarr --quiet --scheduler {cluster.scheduler_address}")
    assert result.status == 1
    assert "lost its scheduler or its workers" in result.err.splitlines()[-1]
    assert list_files() == ["in.h5ad", "in.zarr"]
