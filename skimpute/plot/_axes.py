"""Axes setup and colours for all figures."""

from collections.abc import Iterable

from matplotlib.axes import Axes

GREY, BLUE = "#8c8c8c", "#1f6fb4"


def prepare_axes(ax: Axes | None, width: float = 5, height: float = 4) -> Axes:
    """Return the given axes or new ones, without the upper and right frame."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(width, height), layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def escape_labels(names: Iterable[object]) -> list[str]:
    """Return names that Matplotlib will not take for formulas."""
    return [str(name).replace("$", r"\$") for name in names]
