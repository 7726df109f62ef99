"""Fits in threads and in forked processes, and the thread limits around them."""

import os
import subprocess
import sys

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from skimpute import StackingDenoiser
from skimpute.adapters import METHODS
from tests.helpers import ROOT, make_small_counts, to_array

SCRIPT = """
import multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor
from skimpute import TsImputer
from tests.helpers import make_small_counts

def fit(seed):
    return TsImputer(random_state=seed).fit_transform(make_small_counts()[0]).sum()

totals = list(ThreadPoolExecutor(2).map(fit, [0, 0]))
assert totals[0] == totals[1]
with multiprocessing.get_context("fork").Pool(1) as pool:
    try:
        assert pool.apply_async(fit, [0]).get(timeout=120) == totals[0]
    except RuntimeError as error:
        assert "forked child" in str(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
@pytest.mark.parametrize("layer", ["workqueue", "default"])
def test_fits_in_threads_and_in_a_forked_child_do_not_abort(layer):
    environment = os.environ | {"NUMBA_THREADING_LAYER": layer}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_blas_threads_are_restored_while_a_traceback_lives():
    X = to_array(make_small_counts(3000, 50)[0])
    denoiser = StackingDenoiser(max_cells=200, n_jobs=2).fit(X)
    X[-1, 0] = np.nan
    with threadpool_limits(2, "blas"):
        with pytest.raises(ValueError, match="NaN") as caught:
            denoiser.transform(X)
        assert caught.tb is not None
        assert {
            info["num_threads"] for info in threadpool_info() if info["user_api"] == "blas"
        } == {2}


@pytest.mark.parametrize("method", METHODS)
def test_threaded_transform_restores_the_thread_limits(method):
    X = make_small_counts(3000, 50)[0]
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        estimator = METHODS[method](max_cells=200, n_jobs=3, random_state=0).fit(X)
        for _ in range(3):
            estimator.transform(X)
        after = threadpool_info()
    assert [info for info in before if info not in after] == []


OPENMP_SCRIPT = """
import torch
from threadpoolctl import threadpool_info
from skimpute import TsImputer
from tests.helpers import make_small_counts

assert TsImputer().fit(make_small_counts()[0]).repartitioner_.n_clusters_ > 1
assert {info["num_threads"] for info in threadpool_info() if info["user_api"] == "openmp"} == {1}
"""


@pytest.mark.slow
def test_first_umap_keeps_the_openmp_limit():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "3"}
    subprocess.run([sys.executable, "-c", OPENMP_SCRIPT], cwd=ROOT, env=environment, check=True)
