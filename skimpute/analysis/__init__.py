"""What to do with a result: audit it, correlate genes, and find differential genes."""

from skimpute.analysis._audit import audit_groups
from skimpute.analysis._correlation import correlate_genes
from skimpute.analysis._design import describe_design
from skimpute.analysis._differential import find_differential_genes

__all__ = ["audit_groups", "correlate_genes", "describe_design", "find_differential_genes"]
