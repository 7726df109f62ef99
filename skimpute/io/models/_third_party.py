"""Objects that skimpute has no schema for, in the format of skops, which is imported on use."""

from collections.abc import Sequence
from typing import Any

_SPARSE_CLASSES = {"scipy.sparse._csr.csr_matrix", "scipy.sparse._csr.csr_array"}


def dump_third_party(objects: list[Any]) -> bytes:
    """Return ``objects`` in the format of skops."""
    import skops.io

    try:
        payload = skops.io.dumps(objects)
        # skops writes some objects that it cannot load, such as torch's tensors and lambdas.
        skops.io.loads(payload, trusted=skops.io.get_untrusted_types(data=payload))
    except Exception as error:
        raise ValueError(
            f"The estimator holds an object that a model file cannot store: {error}"
        ) from error
    return bytes(payload)


def load_third_party(payload: bytes, trusted: Sequence[str | type]) -> Any:
    """Return the content of ``payload``, if skops or the user trusts all of its types."""
    import skops.io

    items = [trusted] if isinstance(trusted, str | type) else trusted
    allowed = {
        item if isinstance(item, str) else f"{item.__module__}.{item.__name__}" for item in items
    }
    names = skops.io.get_untrusted_types(data=payload)
    if untrusted := sorted(set(names) - allowed - _SPARSE_CLASSES):
        raise ValueError(
            f"The model uses types that are not skimpute's: {untrusted}. If you trust them, name "
            "them with --trust (in Python, trusted=)."
        )
    return skops.io.loads(payload, trusted=names)
