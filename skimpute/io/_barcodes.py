"""Sample labels in the names of aggregated barcodes."""

import re

import numpy as np
import pandas as pd

from skimpute.utils import Array

#: A barcode with its sample before or after it: ``AAAC...-2``, ``AAAC...-1_ctrl``,
#: ``ctrl_AAAC...``, or velocyto's ``ctrl:AAAC...x``.
_BARCODE = re.compile(r"(?<![A-Za-z])[ACGTN]{12,}x?(?![A-Za-z])")


def get_barcode_batches(names: pd.Index) -> Array:
    """Return each name without its barcode, or one label for all if some name has no barcode."""
    labels = np.empty(len(names), object)
    for index, name in enumerate(names):
        labels[index], n_matches = _BARCODE.subn("", str(name))
        if n_matches == 0:
            return np.full(len(names), "", object)
    return labels


def are_barcodes(names: pd.Index) -> bool:
    """Return whether most of the first 1,000 ``names`` hold a barcode."""
    sample = names[:1000]
    return 2 * sum(bool(_BARCODE.search(str(name))) for name in sample) > len(sample)
