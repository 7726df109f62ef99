"""tsImpute and CPARI, which wire components together."""

from skimpute.imputers._cpari import CPARIImputer
from skimpute.imputers._imputer import BaseImputer, NothingFilledWarning
from skimpute.imputers._model import DONOR_RECORDS
from skimpute.imputers._tsimpute import TsImputer
