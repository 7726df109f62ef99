"""What wraps an estimator or its model: references, groups, third parties and method names."""

from skimpute.adapters._comparison import OUTLIER, REFERENCE_WEIGHT
from skimpute.adapters._methods import DEFAULT_METHODS, METHODS
from skimpute.adapters._per_group import fit_per_group
from skimpute.adapters._reference import adapt_reference
from skimpute.adapters._transformer import TransformerAdapter
