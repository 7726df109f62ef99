"""Resolution of component parameters to seeded estimators, and nested ``set_params``."""

from typing import Any, ClassVar, NamedTuple, Self

from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline

from skimpute.base import BasePartitioner
from skimpute.components import (
    ClustererAdapter,
    PassthroughDetector,
    PassthroughPartitioner,
    PassthroughSmoother,
)
from skimpute.utils import Estimator, ParameterTypeError, clone_with_seed


class ComponentSpec(NamedTuple):
    """A role's passthrough class, and the methods of which a component needs at least one."""

    passthrough_class: type
    methods: tuple[str, ...]


PASSTHROUGH = "passthrough"
PARTITIONER = ComponentSpec(PassthroughPartitioner, ("predict", "fit_predict"))
DETECTOR = ComponentSpec(PassthroughDetector, ("transform",))
SMOOTHER = ComponentSpec(PassthroughSmoother, ("transform",))


class SubEstimatorMixin(BaseEstimator):
    """Resolves ``None`` and ``"passthrough"`` in the parameters named in ``_slots``."""

    #: Each slot's role, and the class that ``None`` stands for.
    _slots: ClassVar[dict[str, tuple[ComponentSpec, type]]]

    def set_params(self, **params: Any) -> Self:
        """Set parameters. ``slot__name`` works on an empty slot, by filling it with its default.

        Returns
        -------
        self
        """
        for slot, (_, default) in self._slots.items():
            nested = [name for name in params if name.startswith(f"{slot}__")]
            current = params.get(slot, getattr(self, slot))
            if nested and current is None:
                params[slot] = default()
            elif nested and isinstance(current, str):
                raise ValueError(f"{nested[0]} cannot be set, because {slot}={current!r}.")
        return super().set_params(**params)

    def _resolve_component(self, slot: str) -> Estimator:
        """Return the unfitted component that a slot stands for."""
        spec, default = self._slots[slot]
        component = getattr(self, slot)
        if component is None:
            return default()
        if isinstance(component, str) and component == PASSTHROUGH:
            return spec.passthrough_class()
        while isinstance(component, Pipeline) and len(component) == 1:
            component = component[0]
        is_valid = hasattr(component, "get_params") and any(
            hasattr(component, m) for m in spec.methods
        )
        if not is_valid or isinstance(component, type):
            raise (ValueError if isinstance(component, str) else ParameterTypeError)(
                f"{slot}={component!r} is not valid: give None (for {default.__name__}), "
                f"'passthrough', or an estimator instance with {' or '.join(spec.methods)}."
            )
        if spec is PARTITIONER and not isinstance(component, BasePartitioner):
            return ClustererAdapter(component)
        return component

    def _clone_component(self, slot: str, seed: int) -> Estimator:
        return clone_with_seed(self._resolve_component(slot), seed)

    def list_parameters(self) -> list[str]:
        """Return every settable parameter name, including those of default components."""
        defaults = {
            slot: self._resolve_component(slot)
            for slot in self._slots
            if getattr(self, slot) is None
        }
        return list(clone(self).set_params(**defaults).get_params())

    def is_unpartitioned(self) -> bool:
        """Return whether every partitioner slot is switched off."""
        slots = [slot for slot, (spec, _) in self._slots.items() if spec is PARTITIONER]
        return all(getattr(self, slot) == PASSTHROUGH for slot in slots)
