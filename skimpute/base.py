"""Base classes for user-defined components. Each docstring is the complete contract of its role.

Subclassing is optional for partitioners, detectors and smoothers: any scikit-learn estimator
that meets the contract fits the slot. `skimpute.utils.check_component` tests a contract.

Rules for all roles:

- ``__init__`` only stores its parameters, because an imputer fits clones.
- A ``random_state`` parameter that is ``None`` receives a seed from the imputer.
- The result for a row depends only on that row and on the fitted state. Rows arrive in chunks of
  any size, from several threads at once.
- Components may be fitted at the same time, in different threads.
- The input must not be modified.
"""

from abc import ABCMeta, abstractmethod
from typing import Self

from sklearn.base import BaseEstimator, ClusterMixin, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags

from skimpute.utils import Array, CellFeatures, CountsInputMixin, Matrix

__all__ = [
    "BaseCandidate",
    "BaseComponent",
    "BaseDetector",
    "BasePartitioner",
    "BaseSmoother",
    "CellFeatures",
]


class BaseComponent(CountsInputMixin, BaseEstimator, metaclass=ABCMeta):
    """Common parent of partitioners, detectors and smoothers."""

    def check_parameters(self) -> None:
        """Raise on invalid parameters. An imputer calls this before it fits any component."""


class BasePartitioner(ClusterMixin, BaseComponent):
    """Splits cells into groups.

    ``fit(X, y=None)`` receives the counts of the imputed genes, as a CSR matrix or an array of
    shape (n_cells, n_genes), and sets ``labels_``: one integer per row, consecutive from 0.
    ``predict(X)`` returns one of those labels for each row of new counts.

    Optionally, ``fit`` takes ``evidence``. In tsImpute's second partition ``X`` holds first
    values at the dropouts, and ``evidence`` holds the observed counts of the same cells. Decide
    on ``evidence`` whether there is more than one group, since first values follow each cell's
    total and form a pattern of their own.

    A clusterer that does not derive from this class receives dense log-normalised values of at
    most 2,000 variable genes instead of counts, and needs no ``predict``.

    Examples
    --------
    >>> import numpy as np
    >>> class DepthPartitioner(BasePartitioner):
    ...     def fit(self, X, y=None):
    ...         self.threshold_ = np.median(np.asarray(X.sum(axis=1)))
    ...         self.labels_ = self.predict(X)
    ...         return self
    ...
    ...     def predict(self, X):
    ...         return (np.asarray(X.sum(axis=1)).ravel() > self.threshold_).astype(int)
    >>> DepthPartitioner().fit_predict(np.array([[1, 0], [9, 9], [0, 2]]))
    array([0, 1, 0])
    """

    labels_: Array
    takes_counts = True

    @abstractmethod
    def fit(self, X: Matrix, y: None = None) -> Self:
        """Find groups in the counts ``X`` and set ``labels_``."""

    @abstractmethod
    def predict(self, X: Matrix) -> Array:
        """Return the integer label of each row of the counts ``X``."""


class BaseDetector(OneToOneFeatureMixin, TransformerMixin, BaseComponent):
    """Decides which zeros of one group of cells are dropouts.

    ``fit(X, y=None)`` receives the dense float32 counts of one group, which may have a single
    cell. ``transform(X)`` returns a boolean mask with the shape of ``X``; probabilities must be
    thresholded first. The imputer ignores the mask at non-zero entries.

    Optionally, ``first_values(X)`` returns finite initial counts with the shape of ``X``. The
    imputer writes them to the masked entries before it repartitions and smooths the cells.
    Without this method the dropouts are zero at those steps.

    Examples
    --------
    >>> import numpy as np
    >>> class HighMeanDetector(BaseDetector):
    ...     def fit(self, X, y=None):
    ...         self.is_high_ = X.mean(axis=0) > 2
    ...         return self
    ...
    ...     def transform(self, X):
    ...         return (X == 0) & self.is_high_
    >>> HighMeanDetector().fit_transform(np.array([[9, 0], [0, 1]])).tolist()
    [[False, False], [True, False]]
    """

    @abstractmethod
    def fit(self, X: Matrix, y: None = None) -> Self:
        """Fit to the counts ``X`` of one group."""

    @abstractmethod
    def transform(self, X: Matrix) -> Array:
        """Return the boolean dropout mask of the counts ``X``."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []
        return tags


class BaseSmoother(OneToOneFeatureMixin, TransformerMixin, BaseComponent):
    """Reconstructs the log-normalised values of one group of cells.

    ``fit(X, y=None)`` receives dense float32 values ``log1p(counts / total * target_sum)`` of one
    group, which may have a single cell. ``transform(X)`` returns a finite reconstruction with
    the shape and scale of ``X``. The imputer clips it at 0 and converts it back to counts.

    Optionally, ``fit`` takes ``entry_weight``: an array with the shape of ``X`` and values from 0
    to 1, where 0 marks an entry that is certainly a dropout and must not count in the loss.
    `CPARIImputer` passes it only when it discounts zeros, so give it the default ``None``.

    Examples
    --------
    >>> import numpy as np
    >>> class MeanSmoother(BaseSmoother):
    ...     def fit(self, X, y=None, entry_weight=None):
    ...         self.mean_ = np.ma.average(X, axis=0, weights=entry_weight).filled(0)
    ...         return self
    ...
    ...     def transform(self, X):
    ...         return np.tile(self.mean_, (len(X), 1))
    >>> MeanSmoother().fit_transform(np.array([[0.0], [2.0]])).tolist()
    [[1.0], [1.0]]
    """

    @abstractmethod
    def fit(self, X: Matrix, y: None = None) -> Self:
        """Fit to the log-normalised values ``X`` of one group."""

    @abstractmethod
    def transform(self, X: Matrix) -> Array:
        """Return the reconstruction of the log-normalised values ``X``."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


class BaseCandidate(CountsInputMixin, BaseEstimator, metaclass=ABCMeta):
    """Estimates each gene's fraction of a cell's molecules, for `StackingDenoiser` to mix.

    ``learn(cells, weight, columns)`` receives the `CellFeatures` of the training cells, their
    sampling weights (mean 1), and the indices of the genes to estimate. The counts hold only the
    genes with evidence of structure, and each part of a large sample has its own clone. It is
    called twice: without the held-out molecules, to fit the mixing weights, and then with all
    molecules of the same cells. The second call may start from the result of the first.

    ``shares(cells)`` returns a non-negative float32 array of shape (n_cells, len(columns)).
    Over all genes, a row should sum to about 1.

    Optionally, ``n_neighbors`` states how many columns of ``cells.neighbors`` the candidate
    reads. The index -1 must be masked. The denoiser then keeps its training cells' coordinates.

    Examples
    --------
    >>> import numpy as np
    >>> class UniformCandidate(BaseCandidate):
    ...     def learn(self, cells, weight, columns):
    ...         self.row_ = np.full(len(columns), 1 / cells.counts.shape[1], np.float32)
    ...         return self
    ...
    ...     def shares(self, cells):
    ...         return np.tile(self.row_, (len(cells.totals), 1))
    >>> from skimpute import StackingDenoiser
    >>> denoiser = StackingDenoiser(candidates={"uniform": UniformCandidate()})
    >>> list(denoiser.fit(np.eye(5) + 1).weights_)
    ['pooled', 'group', 'uniform']
    """

    n_neighbors = 0

    def count_cell_neighbors(self) -> int:
        """Return the number of columns of ``cells.neighbors`` that the candidate reads."""
        return self.n_neighbors

    @abstractmethod
    def learn(self, cells: CellFeatures, weight: Array, columns: Array) -> Self:
        """Fit to weighted training cells, for the genes in ``columns``."""

    @abstractmethod
    def shares(self, cells: CellFeatures) -> Array:
        """Return the estimated fractions, of shape (n_cells, len(columns))."""
