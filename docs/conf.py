"""Sphinx configuration. The source directory is the repository root."""

import os

import skimpute

project = "skimpute"
release = skimpute.__version__
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*", "notebooks/*.ipynb"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "code"
myst_heading_anchors = 3
nb_execution_timeout = 600
# The tutorial needs real data.
nb_execution_excludepatterns = [] if "SKIMPUTE_DATA" in os.environ else ["tutorial.ipynb"]
napoleon_use_ivar = True
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "inherited-members": "BaseEstimator",
    # Methods that only skimpute's other packages call.
    "exclude-members": (
        "check_parameters, describe_parameters, fit_model, is_unpartitioned, list_ablations, "
        "list_parameters, resolve_genes, select_genes, set_model"
    ),
}

# Docstrings inherited from scikit-learn refer to labels and terms of its own site.
suppress_warnings = ["ref.ref", "ref.term"]
