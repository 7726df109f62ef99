"""scikit-learn's metadata routing for scorers that are plain functions."""

from collections.abc import Callable
from typing import TypeVar

from sklearn.utils.metadata_routing import MetadataRequest

Scorer = TypeVar("Scorer", bound=Callable[..., float])


def request_batch(scorer: Scorer) -> Scorer:
    """Make a search pass its ``batch`` to ``scorer`` when metadata routing is enabled."""

    def get_metadata_routing() -> MetadataRequest:
        request = MetadataRequest(owner=scorer.__name__)
        request.score.add_request(param="batch", alias=True)
        return request

    vars(scorer)["get_metadata_routing"] = get_metadata_routing
    return scorer
