"""The estimators by the names that `skimpute.impute` and the command line give them."""

from skimpute.denoiser import StackingDenoiser
from skimpute.imputers import CPARIImputer, TsImputer

METHODS = {"tsimpute": TsImputer, "cpari": CPARIImputer, "stacking": StackingDenoiser}
#: The default method by count type.
DEFAULT_METHODS = {"umi": "stacking", "reads": "cpari"}
