"""Each component's formulas, against an independent computation."""

import signal
import threading

import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import cophenet, linkage
from scipy.optimize import minimize
from scipy.spatial.distance import cdist, squareform
from scipy.stats import nbinom
from sklearn.base import clone
from sklearn.metrics import adjusted_rand_score, get_scorer
from skorch.callbacks import Callback, EpochScoring

from skimpute import (
    BlockAutoencoder,
    CPARIImputer,
    FuzzyConsensusPartitioner,
    IDWSmoother,
    LogNormalizer,
    MedianDropoutDetector,
    ZINBDropoutDetector,
)
from skimpute.components.candidates import PoissonLowRank
from skimpute.components.partitioners._consensus import Consensus, count_blocks
from skimpute.components.smoothers import _network
from skimpute.datasets import make_counts
from skimpute.utils import CellFeatures, check_component, compute_row_totals, to_csr
from tests.helpers import assert_close, make_small_counts, make_tenfold_depth_counts, to_array

X, GROUPS = make_small_counts(300)
LOGS = to_array(LogNormalizer().fit_transform(X))


def test_converged_zinb_is_the_maximum_likelihood():
    rng = np.random.default_rng(0)
    x = rng.negative_binomial(3, 3 / 23, 500) * (rng.random(500) > 0.3)

    def compute_cost(p):
        pi, mean, size = p
        return -np.log(pi * (x == 0) + (1 - pi) * nbinom.pmf(x, size, size / (size + mean))).sum()

    expected = minimize(compute_cost, [0.2, 10, 1], bounds=[(0.01, 0.9), (1, 99), (0.1, 99)]).x
    detector = ZINBDropoutDetector(max_rounds=200, tol=1e-9).fit(x[:, None])
    np.testing.assert_allclose(
        np.ravel([detector.pi_, detector.mean_, detector.size_]), expected, rtol=2e-3
    )


def test_first_values_are_probability_times_mean_times_depth():
    counts = to_array(X)
    detector = ZINBDropoutDetector(augment=2).fit(X)
    depth = counts.sum(axis=1, keepdims=True) / counts.sum(axis=1).mean()
    with np.errstate(invalid="ignore"):
        expected = 2 * detector.pi_ / (counts == 0).mean(axis=0) * detector.mean_ * depth
    mask = detector.transform(X)
    assert mask.any()
    np.testing.assert_allclose(
        detector.first_values(X), np.where(mask, expected, counts), rtol=1e-4
    )


def test_median_rule():
    seen = LOGS.any(axis=0)
    zeros, variation = (LOGS[:, seen] == 0).mean(0), LOGS[:, seen].std(0) / LOGS[:, seen].mean(0)
    flagged = (zeros <= np.median(zeros)) & (variation <= np.median(variation))
    mask = MedianDropoutDetector().fit_transform(X)
    np.testing.assert_array_equal(mask[:, seen], (LOGS[:, seen] == 0) & flagged)
    assert not mask[:, ~seen].any()


@pytest.mark.parametrize("n_neighbors", [None, 5])
def test_idw_against_the_full_weight_matrix(n_neighbors):
    cells = LOGS[:40].astype(float)
    weights = (cdist(cells, cells) + np.diag(np.full(40, np.inf))) ** -2
    if n_neighbors:
        weights *= weights >= np.sort(weights, axis=1)[:, [-n_neighbors]]
    weights += np.diag(weights.max(axis=1))
    weights /= weights.sum(axis=1, keepdims=True)
    out = IDWSmoother(n_passes=3, n_neighbors=n_neighbors).fit_transform(cells)
    np.testing.assert_allclose(out, weights @ weights @ weights @ cells, atol=1e-4)


def test_consensus_against_the_cells_by_cells_matrix():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(120, 1))
    votes = np.column_stack(
        [np.digitize(points[:, 0], np.sort(rng.normal(size=c))) for c in [1, 2, 3] * 100]
    )
    consensus = Consensus(votes, 0.14, points)
    full = (votes[:, None] == votes).mean(axis=2)
    spectrum = np.linalg.svd(full, compute_uv=False)
    np.testing.assert_allclose(consensus.singular_values[:8], spectrum[:8], atol=1e-8)
    distances = squareform(1 - full)
    # Tied distances can merge in another order.
    expected = cophenet(linkage(distances, "average"), distances)[0]
    assert consensus.cophenetic_correlation == pytest.approx(expected, abs=0.02)


def test_block_count_uses_the_threshold_and_then_the_largest_gap():
    assert count_blocks(np.array([5, 3, 1.5, 0.3, 0.2]), 0.14) == 3
    assert count_blocks(np.array([1.0] * 8 + [0.1] * 4), 0.14) == 8


@pytest.mark.slow
def test_memberships_do_not_collapse():
    counts, _, groups = make_counts(
        3000, 1500, 3, setting="uniform", dropout_rate=0.3, random_state=0
    )
    partitioner = FuzzyConsensusPartitioner(random_state=0).fit(counts)
    for memberships in partitioner.memberships_:
        np.testing.assert_allclose(memberships.sum(axis=1), 1)
        assert memberships.max(axis=1).mean() > 0.75
    assert adjusted_rand_score(groups, partitioner.labels_) >= 0.9
    assert 0.8 < partitioner.cophenetic_correlation_ <= 1


@pytest.mark.slow
def test_eight_equal_groups_are_eight_blocks():
    faint = make_counts(4000, 10_000, 8, setting="uniform", dropout_rate=0.3, random_state=0)
    for counts, groups in [(faint.counts, faint.groups), make_tenfold_depth_counts(8, 1200)]:
        labels = FuzzyConsensusPartitioner(random_state=0).fit_predict(counts)
        assert adjusted_rand_score(groups, labels) > 0.95


def test_autoencoder_learns_the_groups():
    out = BlockAutoencoder(random_state=0).fit(LOGS[:200]).transform(LOGS[200:])
    means = np.array([LOGS[group == GROUPS].mean(axis=0) for group in range(3)])[GROUPS[200:]]
    assert np.mean((out - means) ** 2) < 0.3 * np.mean((LOGS.mean(axis=0) - means) ** 2)


def test_genes_beyond_max_genes_are_read_out():
    out = BlockAutoencoder(max_genes=50, random_state=0).fit_transform(LOGS)
    rest = np.argsort(-LOGS.var(axis=0))[50:]
    assert np.mean((out - LOGS)[:, rest] ** 2) < 0.95 * LOGS[:, rest].var(axis=0).mean()


def test_early_stopping_keeps_the_best_epoch():
    stopped = BlockAutoencoder(max_epochs=200, patience=5, random_state=0).fit(LOGS)
    best = int(np.argmin(stopped.validation_curve_)) + 1
    assert best < len(stopped.loss_curve_) < 200
    exact = BlockAutoencoder(max_epochs=best, patience=None, random_state=0).fit(LOGS)
    np.testing.assert_allclose(stopped.transform(LOGS), exact.transform(LOGS), atol=1e-5)


@pytest.mark.parametrize("smoother", [BlockAutoencoder(), IDWSmoother()], ids=str)
def test_entries_of_no_weight_do_not_lower_the_estimate(smoother):
    rng = np.random.default_rng(0)
    kept = rng.random((200, 30)) > 0.5
    values = rng.normal(5, 0.1, kept.shape) * kept
    assert smoother.fit(values).transform(values).mean() == pytest.approx(2.5, abs=0.2)
    assert smoother.fit(values, entry_weight=kept).transform(values).mean() == pytest.approx(
        5, abs=0.1
    )


def test_torch_global_state_is_restored():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    BlockAutoencoder(random_state=0).fit_transform(LOGS)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_num_threads() == threads


class InterruptOnce(Callback):
    def on_epoch_end(self, net, **_):
        if len(net.history) == 2:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def test_ctrl_c_raises(request):
    # A shell starts its background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with pytest.raises(KeyboardInterrupt):
        BlockAutoencoder(max_epochs=500, patience=None, callbacks=[InterruptOnce()]).fit(LOGS)


def test_epoch_scoring_sees_predictions_and_targets():
    scores = []

    def compute_r2(net, X, y):
        scores.append(get_scorer("r2")(net, X, y))
        return scores[-1]

    callbacks = [EpochScoring("r2"), EpochScoring(compute_r2, on_train=True)]
    BlockAutoencoder(max_epochs=8, callbacks=callbacks, random_state=0).fit(LOGS)
    assert scores[-1] > scores[0]


def test_fitted_module_can_be_trained_further():
    first = BlockAutoencoder(module=Bottleneck, max_epochs=5, random_state=0).fit(LOGS)
    second = BlockAutoencoder(module=first.module_, max_epochs=5, random_state=0).fit(LOGS)
    assert second.loss_curve_[0] < first.loss_curve_[0]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_seed_fixes_dropout_on_a_gpu():
    smoother = BlockAutoencoder(module=Bottleneck, max_epochs=5, device="cuda", random_state=0)
    assert smoother.fit(LOGS).loss_curve_ == smoother.fit(LOGS).loss_curve_


def test_tiny_block_gets_its_gene_means():
    out = BlockAutoencoder().fit(LOGS[:3]).transform(LOGS[3:5])
    np.testing.assert_allclose(out, [LOGS[:3].mean(axis=0)] * 2, rtol=1e-6)


def test_authors_layout_trains_on_raw_genes():
    smoother = BlockAutoencoder(
        (40, 10, 40), n_components=None, max_genes=None, batch_norm=True, random_state=0
    ).fit(LOGS)
    assert len(smoother.layers_[0][0]) == ((LOGS > 0).sum(axis=0) >= 3).sum()
    assert smoother.loss_curve_[-1] < 0.9 * smoother.loss_curve_[0]


def test_stored_layers_compute_what_the_module_does():
    module = _network.Autoencoder(4, (6, 3), 5, batch_norm=True)
    torch.nn.init.normal_(module.head.weight)
    inputs = torch.arange(32.0).reshape(8, 4).sin()
    module(inputs)
    smoother = BlockAutoencoder()
    smoother.layers_ = module.export_layers()
    actual = smoother._compute_last_hidden(inputs.numpy()) @ smoother.layers_[-1][0]
    np.testing.assert_allclose(actual, module(inputs).detach(), atol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_agrees_with_the_cpu():
    gpu, cpu = (BlockAutoencoder(device=d, random_state=0).fit(LOGS) for d in ("auto", "cpu"))
    assert gpu.device_ == "cuda"
    assert np.corrcoef(gpu.transform(LOGS).ravel(), cpu.transform(LOGS).ravel())[0, 1] > 0.99


@pytest.mark.parametrize("n_cells", [2, 6, 15])
def test_diffusion_masks_missing_neighbors(n_cells):
    counts = to_csr(X[:n_cells])
    neighbors = np.full((n_cells, 15), -1)
    neighbors[:, 0] = 0
    points = np.random.default_rng(0).normal(0, 0.3, (n_cells, 2))
    cells = CellFeatures(
        counts, compute_row_totals(counts), points, np.zeros(n_cells, int), neighbors
    )
    candidate = PoissonLowRank(n_steps=1, random_state=0)
    fractions = candidate.learn(cells, np.ones(n_cells), np.arange(X.shape[1])).shares(cells)
    assert_close(fractions, np.tile(candidate.programmes_ @ candidate._loadings[0], (n_cells, 1)))


class Bottleneck(torch.nn.Module):
    def __init__(self, n_genes, width=4):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(n_genes, width), torch.nn.Dropout(0.1), torch.nn.Linear(width, n_genes)
        )

    def forward(self, values):
        return self.layers(values)


def test_own_module_is_reached_by_nested_parameters_and_is_seeded():
    imputer = clone(
        CPARIImputer(random_state=0).set_params(
            smoother__module=Bottleneck, smoother__module__width=7
        )
    )
    imputed = imputer.fit_transform(X)
    assert imputer.smoothers_[0].module_.layers[0].out_features == 7
    assert imputed.nnz > X.nnz
    assert (imputer.fit_transform(X) != imputed).nnz == 0
    check_component(BlockAutoencoder(module=Bottleneck, max_epochs=2), "smoother")


def test_skorch_callback_can_stop_training():
    from skorch.callbacks import EarlyStopping, LRScheduler

    callbacks = [
        LRScheduler("StepLR", step_size=1),
        EarlyStopping(patience=2, threshold=0.9, sink=None),
    ]
    assert (
        len(
            BlockAutoencoder(patience=None, callbacks=callbacks, random_state=0)
            .fit(LOGS)
            .loss_curve_
        )
        == 3
    )


@pytest.mark.slow
def test_block_count_of_eight_groups_is_stable_over_seeds():
    counts = make_counts(3000, 1000, 8, setting="uniform", de_strength=1.0, random_state=0).counts
    assert [
        FuzzyConsensusPartitioner(random_state=seed).fit(counts).n_clusters_ for seed in range(10)
    ].count(8) >= 9
