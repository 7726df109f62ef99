"""CPARI's autoencoder."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import call
from typing import Any, Self

import numpy as np

from skimpute.base import BaseSmoother
from skimpute.components.smoothers._inputs import (
    GeneInputEncoder,
    PCAInputEncoder,
    check_weighted_input,
)
from skimpute.components.smoothers._readout import fit_readout
from skimpute.utils import (
    CSR,
    Array,
    Matrix,
    Seed,
    check_input,
    check_number,
    compute_gene_moments,
    draw_seed,
    limit_blas_threads,
    make_rng,
    map_in_threads,
    matmul_by_row,
    register_state,
    select_top_indices,
    take_columns,
    to_csr,
    to_dense,
)

_MIN_CELLS = 10


@register_state(
    "block_autoencoder",
    {"n_features_in_": "=genes", "mean_": "genes"}
    | dict.fromkeys(
        ["device_", "layers_", "module_", "loss_curve_", "validation_curve_", "_input_encoder"], ""
    ),
)
class BlockAutoencoder(BaseSmoother):
    """Reconstruct one block's cells with a small neural network.

    Takes log-normalised values, and returns a dense estimate on that scale. A block of fewer
    than 10 cells is not trained on, and gets its gene means.

    Parameters
    ----------
    hidden_layer_sizes : sequence of int, default=(64, 32, 16, 32, 64)
        The ReLU layers between input and output.
    n_components : int or None, default=32
        The network input is this many principal components, each shrunk by its fraction of signal,
        and the level of the cell's non-zero values.
        ``None`` gives it the genes themselves, as in the paper.
    max_genes : int or None, default=1000
        The network is trained to reconstruct this many genes of highest variance; the rest are
        predicted from its last hidden layer by ridge regression. ``None`` trains on all.
    learning_rate : float, default=0.005
        Adam's.
    max_epochs : int, default=30
    batch_size : int, default=128
    l2 : float, default=1e-6
        Weight decay.
    batch_norm : bool, default=False
    patience : int or None, default=4
        Stop after this many epochs without progress. The best epoch's weights are kept.
    validation_fraction : float, default=0.1
        The fraction of cells held out for early stopping. With 0, the training loss is used.
    device : str, default="auto"
        Where to train: ``"auto"`` takes CUDA if there is one. The fitted weights are kept in
        NumPy, so the model opens and transforms anywhere.
    random_state : int, RandomState or None, default=None
    module : torch.nn.Module class or instance, default=None
        Your own network, which maps the log values of all genes to their reconstruction. A class
        gets the number of genes for each required positional argument not in ``module_params``.
        It replaces ``hidden_layer_sizes``, ``n_components``, ``max_genes`` and ``batch_norm``.
    module_params : dict, default=None
        Arguments of the module's constructor. ``set_params(module__name=...)`` sets one.
    callbacks : list of skorch callbacks, default=None
        Each fit uses copies of them.

    Attributes
    ----------
    loss_curve_, validation_curve_ : list of float
        The loss in each epoch, relative to that of the gene means.
    layers_ : list of (weights, biases)
        The last gives all genes. Empty if the block was too small to train on.
    module_ : torch.nn.Module or None
        The fitted ``module``, on the CPU, if one was given and trained.
    device_ : str
    mean_ : ndarray of shape (n_genes,)

    Notes
    -----
    The authors' network is ``BlockAutoencoder((1000, 1000, 4000, 2000, 500, 10, 4000, 1000,
    1000), n_components=None, max_genes=None, batch_norm=True, learning_rate=1e-4,
    batch_size=256, max_epochs=100, patience=None)``. Its ReLU output is here a floor at zero
    after training.

    Examples
    --------
    >>> from skimpute import LogNormalizer
    >>> from skimpute.datasets import make_counts
    >>> X = make_counts(200, 300, 3, setting="umi", depth=1000, random_state=0).counts
    >>> smoother = BlockAutoencoder(random_state=0).fit(LogNormalizer().fit_transform(X))
    >>> smoother.loss_curve_[-1] < smoother.loss_curve_[0]
    True
    """

    accepts_csr = True

    def __init__(
        self,
        hidden_layer_sizes: Sequence[int] = (64, 32, 16, 32, 64),
        *,
        n_components: int | None = 32,
        max_genes: int | None = 1000,
        learning_rate: float = 0.005,
        max_epochs: int = 30,
        batch_size: int = 128,
        l2: float = 1e-6,
        batch_norm: bool = False,
        patience: int | None = 4,
        validation_fraction: float = 0.1,
        device: str = "auto",
        random_state: Seed = None,
        module: Any = None,
        module_params: dict[str, Any] | None = None,
        callbacks: Sequence[Any] | None = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.n_components = n_components
        self.max_genes = max_genes
        self.learning_rate = learning_rate
        self.max_epochs = max_epochs
        self.batch_size = batch_size
        self.l2 = l2
        self.batch_norm = batch_norm
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.device = device
        self.random_state = random_state
        self.module = module
        self.module_params = module_params
        self.callbacks = callbacks

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the parameters; with ``deep``, also ``module_params`` as ``module__name``."""
        nested = self.module_params if deep and isinstance(self.module_params, dict) else {}
        return dict(super().get_params(deep)) | {f"module__{k}": v for k, v in nested.items()}

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``module__name`` sets an argument of the module's constructor."""
        nested = {
            key.removeprefix("module__"): params.pop(key)
            for key in list(params)
            if key.startswith("module__")
        }
        super().set_params(**params)
        if nested:
            self.module_params = {**(self.module_params or {}), **nested}
        return self

    def check_parameters(self) -> None:
        from skimpute.components.smoothers._network import resolve_device

        if np.ndim(self.hidden_layer_sizes) != 1 or len(self.hidden_layer_sizes) == 0:
            raise ValueError(
                f"hidden_layer_sizes={self.hidden_layer_sizes!r} must list the layers' widths."
            )
        for width in self.hidden_layer_sizes:
            check_number("hidden_layer_sizes", width, 1)
        for name in ("n_components", "max_genes", "patience"):
            check_number(name, getattr(self, name), 1, optional=True)
        check_number("learning_rate", self.learning_rate, 1e-12, integer=False)
        check_number("max_epochs", self.max_epochs, 1)
        check_number("batch_size", self.batch_size, 3)
        check_number("l2", self.l2, 0, integer=False)
        check_number("validation_fraction", self.validation_fraction, 0, 0.5, integer=False)
        if self.module is None and self.module_params:
            raise ValueError(f"module_params={self.module_params!r} needs a module of your own.")
        self.device_ = resolve_device(self.device)

    def fit(self, X: Matrix, y: None = None, entry_weight: Matrix | None = None) -> Self:
        """Train on the log values ``X``. ``entry_weight`` scales each entry's loss."""
        with limit_blas_threads():
            values, weight, self.mean_ = check_weighted_input(self, X, entry_weight)
            self._fit(values, weight)
        return self

    def _fit(self, values: CSR, weight: Array | None) -> None:
        from skimpute.components.smoothers._network import (
            build_autoencoder,
            build_module,
            train_network,
        )

        detected, _, variance = compute_gene_moments(values)
        variance = variance * (detected >= 3)
        self.layers_: list[tuple[Array, Array]] = []
        self.module_: Any = None
        self.loss_curve_: list[float] = []
        self.validation_curve_: list[float] = []
        if values.shape[0] < _MIN_CELLS or not variance.any():
            return

        rng = make_rng(self.random_state)
        if self.module is not None:
            arrays = [to_dense(values)] * 2 + ([] if weight is None else [np.sqrt(weight)])
            build = partial(build_module, self.module, self.module_params or {}, values.shape[1])
            module, self.loss_curve_, self.validation_curve_ = train_network(
                build, arrays, self, rng
            )
            # In float64, so that the result does not depend on the number of rows in a call.
            self.module_ = module.cpu().double().eval()
            return
        trained_genes = select_top_indices(variance, self.max_genes or len(variance))
        self._input_encoder: GeneInputEncoder | PCAInputEncoder = GeneInputEncoder(
            trained_genes, self.mean_
        )

        def fit_inputs() -> Array:
            if self.n_components is not None:
                self._input_encoder = PCAInputEncoder(
                    values, select_top_indices(variance, 2000), self.n_components, draw_seed(rng)
                )
            return self._input_encoder.encode(values)

        inputs, (targets, target_scale) = map_in_threads(
            call, [fit_inputs, lambda: _build_targets(values, self.mean_, weight, trained_genes)]
        )
        build = partial(build_autoencoder, inputs.shape[1], len(trained_genes), self)
        module, self.loss_curve_, self.validation_curve_ = train_network(
            build, [to_dense(inputs), *targets], self, rng
        )
        self.layers_ = module.export_layers()

        head = np.zeros((self.hidden_layer_sizes[-1] + 1, values.shape[1]))
        if len(trained_genes) < np.count_nonzero(variance):
            hidden = self._compute_last_hidden(inputs)
            head = fit_readout(hidden, values, self.mean_, weight) * (variance > 0)
        head[:, trained_genes] = target_scale * np.vstack(self.layers_[-1])
        self.layers_[-1] = to_dense(head[:-1]), to_dense(head[-1] + self.mean_)

    def _compute_last_hidden(self, values: Array) -> Array:
        for weights, biases in self.layers_[:-1]:
            values = np.maximum(values @ weights + biases, 0)
        return values

    def transform(self, X: Matrix) -> Array:
        """Return the reconstruction of the log values ``X``."""
        X = check_input(self, X, reset=False)
        if self.module_ is not None:
            from skimpute.components.smoothers._network import apply_module

            return np.maximum(apply_module(self.module_, to_dense(X)), 0)
        if not self.layers_:
            return np.tile(self.mean_, (X.shape[0], 1))
        # In float64, so that the result does not depend on how BLAS splits the rows.
        hidden = self._compute_last_hidden(self._input_encoder.encode(to_csr(X)))
        weights, biases = self.layers_[-1]
        logs = matmul_by_row(hidden, weights)
        logs += to_dense(biases)
        return np.maximum(logs, 0, out=logs)


def _build_targets(
    values: CSR, means: Array, weight: Array | None, genes: Array
) -> tuple[list[Array], float]:
    """Return the centred, scaled values of ``genes`` and any roots of weights, and their scale."""
    residuals = to_dense(take_columns(values, genes))
    residuals -= means[genes]
    roots = [] if weight is None else [np.sqrt(weight.take(genes, axis=1))]
    scale = max(float(np.sqrt(np.mean(reduce(np.multiply, roots, residuals) ** 2))), 1e-6)
    residuals /= scale
    return [residuals, *roots], scale
