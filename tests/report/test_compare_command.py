"""The table, advice and page of ``skimpute compare``."""

import re
from html.parser import HTMLParser

import anndata
import numpy as np
import pandas as pd
import pytest

from skimpute.adapters import METHODS
from skimpute.datasets import make_counts
from skimpute.report._advice import build_advice
from tests.helpers import list_files


@pytest.mark.slow
def test_compare_advises_and_keeps_names_as_text(adata, run):
    hostile = "<script>alert(1)</script> $\\frac$"
    adata.var_names = [f"{hostile}{j}" for j in range(adata.n_vars)]
    adata.obs["type"] = adata.obs["type"].cat.rename_categories(lambda name: f"<b>{name}")
    adata.obs.loc[adata.obs_names[:3], "type"] = None
    adata.write_h5ad("in.h5ad")
    result = run("compare in.h5ad --batch-key batch --labels type -o report.html")
    assert all(
        name in result.out for name in [*METHODS, "unimputed", "constant fill", "pooled baseline"]
    )
    assert "Use --method stacking" in result.out
    assert "Null genes called" in result.out
    assert "millinat" not in result.out
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    with open("report.html", encoding="utf-8") as page:
        parser.feed(page.read())
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    assert [dict(attributes)["src"][:10] for tag, attributes in tags if tag == "img"] == [
        "data:image"
    ] * 4
    assert hostile in "".join(texts)


@pytest.mark.parametrize(
    ("scale", "score"), [(1, "Molecule gain"), (np.linspace(20, 60, 500), "Masking gain")]
)
@pytest.mark.slow
def test_compare_advises_against_imputing_noise(adata, run, scale, score):
    anndata.AnnData(
        make_counts(400, 500, setting="unstructured", random_state=0).counts.multiply(scale).tocsr()
    ).write_h5ad("in.h5ad")
    result = run("compare in.h5ad -o report.html")
    assert score in result.out
    assert "Do not impute" in result.out
    assert "report.html" in list_files()


def test_advice_counts_the_negative_controls_and_reports_disagreement():
    table = pd.DataFrame(
        {
            "method": ["stacking", "cpari", "tsimpute", "unimputed"],
            "masking_gain": [0.0, 0.2, 0.3, 0.0],
            "masking_gain_std": 0.01,
            "null_genes": [0, 0, 0.4, 0],
            "off_target": [1, 1.1, 1, 1],
            "pair_leak": 0.0,
            "ari": [0.5, 0.5, 0.5, 0.6],
        }
    )
    advice = build_advice(table, "masking_gain", has_structure=True)
    assert advice[:2] == ("cpari", True)
    assert re.search(
        r"disagree: tsimpute .* 40% of pure-noise genes.*'unimputed' \(ARI 0.60", advice.text
    )
    assert not build_advice(
        table.assign(pair_leak=0.1), "masking_gain", has_structure=True
    ).is_recommended
    unknown = table.assign(pair_leak=np.nan)
    assert "cannot be judged" in build_advice(unknown, "masking_gain", has_structure=True).text
