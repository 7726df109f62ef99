"""The genes that the levels of a column are named after, such as the target of a guide."""

import re
from collections.abc import Mapping

import numpy as np

from skimpute.utils import Array

#: The end of a run of digits, of capitals or of other letters.
_WORD_END = re.compile(r"\d(?!\d)|[A-Z](?![A-Z\d])|[a-z](?![a-z\d])|[A-Za-z](?=\d+$)")
_MIN_NAME_LENGTH = 2


def find_targets(levels: Array, gene_indices: Mapping[str, int]) -> Array:
    """Return rows of a level's index and of a gene that its name holds, as ``sgSTAT2_1`` does.

    The keys of ``gene_indices`` are in upper case. Of overlapping names the longest counts.
    """
    pairs = set()
    for index, level in enumerate(map(str, levels)):
        spans = [
            (start, match.end())
            for match in _WORD_END.finditer(level)
            for start in range(match.end() - _MIN_NAME_LENGTH + 1)
            if level[start : match.end()].upper() in gene_indices
        ]
        for start, stop in spans:
            if not any(a <= start and stop <= b and b - a > stop - start for a, b in spans):
                pairs.add((index, gene_indices[level[start:stop].upper()]))
    return np.array(sorted(pairs), int).reshape(-1, 2)
