"""Answering "does imputation help these data?", in a table, a sentence and a page."""

from skimpute.report._assess import assess
from skimpute.report._page import render_page
from skimpute.report._tuning import MAX_TUNING_CELLS, search_parameters
