"""Type aliases used across the package."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
#: A SciPy CSR matrix with sorted indices, no duplicates and no stored zeros.
CSR: TypeAlias = Any
#: A NumPy array, a SciPy sparse matrix or a data frame, cells x genes.
Matrix: TypeAlias = Any
#: A scikit-learn estimator; where a slot takes one, also ``None`` or ``"passthrough"``.
Estimator: TypeAlias = Any
Seed: TypeAlias = int | np.random.RandomState | None
