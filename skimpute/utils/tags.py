"""scikit-learn's estimator tags, extended by what skimpute's wiring needs to know."""

from dataclasses import dataclass, fields

from sklearn.base import BaseEstimator
from sklearn.utils import Tags, TargetTags, get_tags


@dataclass(slots=True)
class CountTags(Tags):
    """The defaults describe a third-party estimator."""

    #: Whether it is one of skimpute's imputers or its denoiser.
    is_count_transformer: bool = False
    #: Whether only zeros change. If not, the output is dense float32.
    preserves_observed: bool = False
    #: The names that ``extra_layers`` accepts.
    extra_layers: tuple[str, ...] = ("log1p",)
    #: Whether a partitioner receives counts, and not log-normalised values.
    takes_counts: bool = False
    #: Whether a detector or smoother may receive CSR instead of the promised dense array. A class
    #: sets it only for its exact type, since a user's subclass relies on the contract.
    accepts_csr: bool = False
    #: The columns of ``CellFeatures.neighbors`` that a candidate reads.
    n_cell_neighbors: int = 0


class CountsInputMixin:
    """Sets the tags for non-negative input, sparse or dense."""

    def __sklearn_tags__(self) -> CountTags:
        base = super().__sklearn_tags__()  # type: ignore[misc]
        tags = CountTags(**{field.name: getattr(base, field.name) for field in fields(base)})
        tags.input_tags.sparse = tags.input_tags.positive_only = True
        if tags.transformer_tags is not None:
            tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


def get_count_tags(estimator: object) -> CountTags:
    """Return the tags of any object; a `FrozenEstimator` has those of its estimator."""
    tags = get_tags(estimator) if isinstance(estimator, BaseEstimator) else None
    return tags if isinstance(tags, CountTags) else CountTags(None, TargetTags(required=False))
