"""Impute dropouts in single-cell RNA-seq counts, with scikit-learn estimators."""

import lazy_loader

__version__ = "1.0.0"

# The public names are listed in __init__.pyi, and each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
