"""`find_differential_genes` on the designs of real studies."""

import json
from functools import partial

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from skimpute.analysis import find_differential_genes
from tests.helpers import get_reference_path

pytestmark = pytest.mark.slow


def make_study(donors, conditions, effects=None, n_cells=30, **columns):
    """Return one sample per entry of the arguments; the condition triples the first 20 genes."""
    rng, sizes = np.random.default_rng(0), np.broadcast_to(n_cells, len(donors))
    means = rng.lognormal(0.5, 0.5, 150) * rng.lognormal(0, 0.25, (max(donors) + 1, 150))[donors]
    means[:, :20] *= 1 + 2 * np.array(conditions)[:, None]
    if effects is not None:
        means *= rng.lognormal(0, 0.7, (max(effects) + 1, 150))[effects]
    obs = pd.DataFrame({"condition": np.take(["ctrl", "stim"], conditions), **columns})
    obs = obs.loc[obs.index.repeat(sizes)].reset_index(drop=True).rename(index=str)
    return anndata.AnnData(sp.csr_matrix(rng.poisson(means.repeat(sizes, axis=0))), obs)


def check_genes(adata, **options):
    table = find_differential_genes(adata, "condition", "stim", "ctrl", **options)
    hits = table.loc[table["qvalue"] < 0.05, "gene"].astype(int)
    assert (hits < 20).sum() >= 18
    assert (hits >= 20).sum() <= 6
    return table


UNPAIRED = np.arange(8), np.arange(8) // 4
PAIRED = np.arange(12) // 2, np.arange(12) % 2


@pytest.mark.parametrize("name", ["donor", "ind", "biosample_id"])
@pytest.mark.parametrize(("design", "expected"), [(UNPAIRED, "unpaired"), (PAIRED, "paired")])
def test_donors_are_found_under_any_name_beside_attributes_and_lanes(name, design, expected):
    donors, conditions = design
    adata = make_study(donors, conditions, **{name: donors}, donor_sex=donors % 2)
    adata.obs["technical_replicate"] = np.arange(adata.n_obs) % 3
    attributes = check_genes(adata).attrs
    assert (attributes["replicate"], attributes["design"]) == (name, expected)


def test_donor_with_one_condition_keeps_the_pairing():
    table = check_genes(make_study(PAIRED[0][1:], PAIRED[1][1:], donor=PAIRED[0][1:]))
    assert table.attrs["formula"] == "~ donor + condition"
    assert table.attrs["cells_per_sample"]["all"]["0, stim"] == 30
    assert (table[["base_mean", "standard_error"]] > 0).all(axis=None)


def test_samples_of_one_cell_are_left_out():
    check_genes(make_study(*UNPAIRED, n_cells=[60, 60, 60, 1] * 2, donor=UNPAIRED[0]))


def test_unbalanced_batch_is_adjusted_and_a_confounded_one_is_an_error():
    donors, batches = np.arange(12), np.array([0, 0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 1])
    adata = make_study(donors, donors // 6, batches, donor=donors, seq_run=batches, age=donors % 5)
    assert check_genes(adata).attrs["formula"] == "~ seq_run + condition"
    assert (
        check_genes(adata, covariates=["age", "seq_run"]).attrs["formula"]
        == "~ age + seq_run + condition"
    )
    adata.obs["seq_run"] = adata.obs["donor"] // 3
    with pytest.raises(ValueError, match="'seq_run' is confounded with 'condition'"):
        check_genes(adata)


def test_lanes_of_one_donor_are_no_replicates():
    adata = make_study([0, 0, 1, 1], [0, 0, 1, 1], donor=list("aabb"), lane=range(4))
    with pytest.warns(UserWarning, match="no replicates.*'donor'"):
        assert (
            find_differential_genes(adata, "condition", "stim", "ctrl").attrs["design"] == "cells"
        )


def test_two_possible_replicates_are_listed():
    adata = make_study(*PAIRED, abc=PAIRED[0])
    adata.obs["xyz"], adata.obs["uvw"] = np.random.default_rng(0).integers(4, size=(2, adata.n_obs))
    with pytest.raises(ValueError, match=r"any of \[.*'xyz'.*replicate="):
        check_genes(adata)


def test_cases_of_reported_faults():
    directory = get_reference_path("inputs_3")
    cases = json.loads((directory / "expected.json").read_text())["cases"]
    cases = {name: case for name, case in cases.items() if "changed_genes" in case}
    assert len(cases) == 8
    for name, case in cases.items():
        run = partial(
            find_differential_genes,
            anndata.read_h5ad(directory / name),
            "condition",
            "stim",
            "ctrl",
        )
        if name.startswith("confounded"):
            with pytest.raises(ValueError, match="'batch'"):
                run()
        elif name.startswith("lanes"):
            with pytest.warns(UserWarning, match="'donor'"):
                run()
        else:
            hits = (table := run()).loc[table["qvalue"] < 0.05, "gene"].isin(case["changed_genes"])
            assert hits.sum() >= case["min_true_positives"], name
            assert (~hits).sum() <= case["max_false_positives"], name
