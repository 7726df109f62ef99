"""The torch module behind `BlockAutoencoder`, and its training through skorch.

Importing this takes seconds, so it is imported only when a network is fitted.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetRegressor
from skorch.callbacks import Callback
from threadpoolctl import ThreadpoolController
from torch import nn

from skimpute.utils import Array, to_dense

#: Initialisation and dropout draw from torch's one global generator.
_GLOBAL_RNG_LOCK = threading.Lock()
_OPENMP = ThreadpoolController().select(user_api="openmp")
#: Smaller networks train faster on one thread, and many times faster on a busy machine.
_MAX_SERIAL_PARAMETERS = 10**6
#: The relative fall in loss that counts as progress.
_MIN_IMPROVEMENT = 1e-3


class Autoencoder(nn.Module):
    """ReLU layers (``body``) and a linear ``head``, which starts at zero."""

    def __init__(self, n_in: int, hidden: Sequence[int], n_out: int, batch_norm: bool) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for n_inputs, n_outputs in pairwise([n_in, *hidden]):
            linear = nn.Linear(n_inputs, n_outputs)
            nn.init.kaiming_normal_(linear.weight, nonlinearity="relu")
            layers += [linear, *[nn.BatchNorm1d(n_outputs)] * batch_norm, nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(hidden[-1], n_out)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the reconstruction."""
        return self.head(self.body(inputs))

    def export_layers(self) -> list[tuple[Array, Array]]:
        """Return the weights (inputs x outputs) and biases, with batch normalisation folded in."""
        linear: list[nn.Linear] = []
        for layer in [*self.eval().body, self.head]:
            if isinstance(layer, nn.Linear):
                linear.append(layer)
            elif isinstance(layer, nn.BatchNorm1d):
                linear[-1] = nn.utils.fuse_linear_bn_eval(linear[-1], layer)
        arrays = [(layer.weight.detach().T, layer.bias.detach()) for layer in linear]
        return [
            (weight.cpu().double().numpy(), bias.cpu().double().numpy()) for weight, bias in arrays
        ]


class _WeightedRegressor(NeuralNetRegressor):
    """A net whose batches are ``((inputs, root of weight), targets)``; the weights are optional."""

    def infer(self, x: list[torch.Tensor], **_: Any) -> torch.Tensor:
        return self.module_(x[0])

    def get_loss(self, y_pred: Any, y_true: Any, X: Any = None, training: bool = False) -> Any:
        if len(X) > 1:
            y_pred, y_true = y_pred * X[1], y_true * X[1]
        return self.criterion_(y_pred, y_true)


class _RowDataset(torch.utils.data.Dataset):
    """Some rows of the inputs and targets."""

    def __init__(self, tensors: list[torch.Tensor], rows: Array) -> None:
        self.tensors, self.rows = tensors, rows

    def __len__(self) -> int:
        return len(self.rows)


class _BatchIterator:
    """Batches of nearly equal size, shuffled by ``rng``; torch's loader indexes row by row."""

    def __init__(self, cells: _RowDataset, batch_size: int, rng: Any = None) -> None:
        self.cells, self.rng = cells, rng
        self.count = max(round(len(cells) / batch_size), 1)

    def __iter__(self) -> Iterator[Any]:
        rows, tensors = self.cells.rows, self.cells.tensors
        for batch in np.array_split(self.rng.permutation(rows) if self.rng else rows, self.count):
            index = torch.from_numpy(batch).to(tensors[0].device)
            inputs, targets, *weights = (tensor.index_select(0, index) for tensor in tensors)
            yield [inputs, *weights], targets


class _EarlyStopping(Callback):
    """Stores the best weights, and stops after ``patience`` epochs without improvement."""

    def __init__(self, monitor: str, patience: int | None, cancelled: threading.Event) -> None:
        self.monitor, self.patience, self.cancelled = monitor, patience, cancelled
        self.best, self.epochs_without_improvement = np.inf, 0
        self.weights: dict[str, torch.Tensor] | None = None

    def on_epoch_end(self, net: NeuralNet, **_: Any) -> None:
        loss = net.history[-1, self.monitor]
        self.epochs_without_improvement = (
            0 if loss < self.best * (1 - _MIN_IMPROVEMENT) else self.epochs_without_improvement + 1
        )
        if loss < self.best:
            self.best, self.weights = loss, copy.deepcopy(net.module_.state_dict())

    def on_epoch_begin(self, net: NeuralNet, **_: Any) -> None:
        # Stopping here lets the user's callbacks see the end of the last epoch.
        if self.epochs_without_improvement == self.patience:
            net.history.pop()
            raise KeyboardInterrupt

    def on_batch_end(self, net: NeuralNet, **_: Any) -> None:
        if self.cancelled.is_set():
            raise KeyboardInterrupt


def resolve_device(device: str) -> str:
    """Turn ``"auto"`` into a device, and reject one that torch cannot use here."""
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(1, device=device)
    except (AssertionError, RuntimeError, TypeError, ImportError) as error:
        raise ValueError(
            f"device={device!r} is not available on this machine; use 'cpu' or 'auto'."
        ) from error
    return str(device)


def build_autoencoder(n_inputs: int, n_outputs: int, autoencoder: Any) -> nn.Module:
    """Return the built-in network for the parameters of a `BlockAutoencoder`."""
    return Autoencoder(n_inputs, autoencoder.hidden_layer_sizes, n_outputs, autoencoder.batch_norm)


def build_module(module: Any, parameters: dict[str, Any], n_genes: int) -> nn.Module:
    """Return a new instance of a user's module class, or a copy of a module instance."""
    if isinstance(module, nn.Module) and not parameters:
        instance = copy.deepcopy(module).float()
    else:
        factory = type(module) if isinstance(module, nn.Module) else module
        required = [
            name
            for name, parameter in inspect.signature(factory).parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
        instance = factory(**dict.fromkeys(required, n_genes) | parameters)
    shape = apply_module(instance.eval(), np.zeros((2, n_genes), np.float32)).shape
    if shape != (2, n_genes):
        raise ValueError(
            f"module must map (2, {n_genes}) values to the same shape, but gave {shape}."
        )
    return instance


def apply_module(module: nn.Module, values: Array) -> Array:
    """Return a module's output for ``values``, in float32."""
    with torch.no_grad():
        return to_dense(module(torch.tensor(values).to(next(module.parameters()))).cpu().numpy())


def train_network(
    build: Callable[[], nn.Module], arrays: list[Array], autoencoder: Any, rng: np.random.Generator
) -> tuple[Any, list[float], list[float]]:
    """Fit the module from ``build`` to ``[inputs, targets]``, and ``sqrt(weight)`` if given.

    Returns the module at its best epoch, and the training and validation loss of each epoch.
    """
    # skorch takes every KeyboardInterrupt for a callback's request to stop. Signals reach only the
    # main thread, so in another one that is true, and Ctrl-C is raised here.
    cancelled = threading.Event()
    with ThreadPoolExecutor(1, "skimpute") as pool:
        try:
            return pool.submit(_train_seeded, build, arrays, autoencoder, rng, cancelled).result()
        finally:
            cancelled.set()


@contextmanager
def _seed_generators(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the global generators of the CPU and of ``device``, and restore them afterwards."""
    indices = [] if device.type == "cpu" else [device.index or 0]
    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(indices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for index in indices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            getattr(torch, device.type).set_rng_state(state, index)
        yield


def _train_seeded(
    build: Callable[[], nn.Module],
    arrays: list[Array],
    autoencoder: Any,
    rng: np.random.Generator,
    cancelled: threading.Event,
) -> tuple[Any, list[float], list[float]]:
    with ExitStack() as stack:
        with ExitStack() as seeded:
            device = torch.device(autoencoder.device_)
            seeded.enter_context(_seed_generators(device, int(rng.integers(2**31))))
            module = build()
            # Only a user's module can draw random numbers in training, as dropout does.
            if autoencoder.module is not None:
                stack.push(seeded.pop_all())
        if sum(parameter.numel() for parameter in module.parameters()) < _MAX_SERIAL_PARAMETERS:
            # OpenMP's limit is per thread, unlike torch.set_num_threads. torch initialises it on
            # first use.
            torch.get_num_threads()
            stack.enter_context(_OPENMP.limit(limits=1))
        return _train_module(module, arrays, autoencoder, rng, cancelled)


def _train_module(
    module: nn.Module,
    arrays: list[Array],
    autoencoder: Any,
    rng: np.random.Generator,
    cancelled: threading.Event,
) -> tuple[Any, list[float], list[float]]:
    tensors = [torch.from_numpy(array).to(autoencoder.device_) for array in arrays]
    order = rng.permutation(len(arrays[0]))
    n_validation = int(autoencoder.validation_fraction * len(order))
    split = (
        _RowDataset(tensors, order[n_validation:]),
        _RowDataset(tensors, order[:n_validation]) if n_validation else None,
    )
    early_stopping = _EarlyStopping(
        "valid_loss" if n_validation else "train_loss", autoencoder.patience, cancelled
    )
    net = _WeightedRegressor(
        module,
        optimizer=torch.optim.Adam,
        optimizer__weight_decay=autoencoder.l2,
        optimizer__fused=True,
        lr=autoencoder.learning_rate,
        max_epochs=autoencoder.max_epochs,
        batch_size=autoencoder.batch_size,
        iterator_train=_BatchIterator,
        iterator_train__rng=rng,
        iterator_valid=_BatchIterator,
        train_split=lambda *_, **__: split,
        callbacks=[
            ("best_epoch", early_stopping),
            *copy.deepcopy(list(autoencoder.callbacks or ())),
        ],
        callbacks__print_log=None,
        device=autoencoder.device_,
        verbose=0,
    ).fit(split[0], None)
    if early_stopping.weights is None:
        raise ValueError(f"Training diverged; lower learning_rate={autoencoder.learning_rate}.")
    module.load_state_dict(early_stopping.weights)
    validation = list(map(float, net.history[:, "valid_loss"])) if n_validation else []
    return module, list(map(float, net.history[:, "train_loss"])), validation
