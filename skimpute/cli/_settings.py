"""Turning options into an estimator."""

import ast
import os
import re
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import pandas as pd

from skimpute import components
from skimpute.adapters import METHODS
from skimpute.utils import Estimator

_KEYWORDS = {"none": None, "true": True, "false": False}


def _parse_gene_list(values: Sequence[str]) -> list[str]:
    """Return the names in comma-separated lists, or in files of such lists or of one per line."""
    texts = [Path(v).read_text(encoding="utf-8-sig") if os.path.isfile(v) else v for v in values]
    names = (name.strip(' "') for text in texts for name in re.split(r"[,;\t\r\n]", text))
    return [name for name in names if name and not name.startswith("#")]


def _parse_value(text: str) -> Any:
    if text.lower() in _KEYWORDS:
        return _KEYWORDS[text.lower()]
    if text in components.__all__:
        return getattr(components, text)()
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _apply_settings(imputer: Estimator, settings: Sequence[str]) -> None:
    """Apply ``name=value`` texts, components before their nested parameters."""
    for setting in sorted(settings, key=lambda setting: setting.partition("=")[0].count("__")):
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not equals:
            raise ValueError(f"--set {setting} needs the form name=value, as in max_cells=10000.")
        known = imputer.list_parameters()
        if name not in known:
            matches = get_close_matches(name, known, n=1, cutoff=0.5)
            hint = f"did you mean {matches[0]}?" if matches else f"choose from {', '.join(known)}."
            raise ValueError(
                f"--set {name}: {type(imputer).__name__} has no such parameter; {hint}"
            )
        imputer.set_params(**{name: _parse_value(text)})


def build_estimator(
    method: str,
    *,
    seed: int,
    jobs: int | None,
    quiet: bool,
    genes: Sequence[str] = (),
    extra_genes: Sequence[str] = (),
    settings: Sequence[str] = (),
    device: str | None = None,
) -> Estimator:
    """Return the unfitted estimator that the options describe."""
    imputer = METHODS[method](random_state=seed, n_jobs=jobs, verbose=not quiet)
    selected, extra = _parse_gene_list(genes), _parse_gene_list(extra_genes)
    selects_output = "genes" in imputer.get_params()
    if genes and not selects_output:
        raise ValueError(
            f"--genes is for --method stacking; {method} writes every gene. Use --extra-genes to "
            "have genes imputed, or --set n_top_genes=N to impute fewer."
        )
    if genes:
        imputer.set_params(genes=selected + extra)
    elif extra and not selects_output:
        imputer.set_params(extra_genes=extra)
    _apply_settings(imputer, settings)
    if device:
        names = [name for name in imputer.list_parameters() if name.endswith("__device")]
        if not names and device not in ("auto", "cpu"):
            raise ValueError(f"--device is for --method cpari; {method} runs on the CPU.")
        imputer.set_params(**dict.fromkeys(names, device))
    return imputer


def split_names(values: Sequence[str]) -> list[str]:
    """Return the names in a repeated option whose values are comma-separated lists."""
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def parse_batch_keys(values: Sequence[str], obs: pd.DataFrame) -> str | list[str] | None:
    """Convert ``--batch-key`` to ``batch_key``. A column's exact name takes precedence."""
    keys = [key for value in values for key in ([value] if value in obs else split_names([value]))]
    if len(keys) == 1 and keys[0] not in obs and keys[0].lower() in ("auto", "none"):
        return "auto" if keys[0].lower() == "auto" else None
    return keys if values else "auto"
