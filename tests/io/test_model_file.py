"""Model files."""

import json
import pickle
import zipfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import FunctionTransformer

from skimpute import IDWSmoother, TsImputer, fit, impute, load_model, save_model
from skimpute.imputers import METHODS
from skimpute.io._model_file import MODEL_FORMAT_VERSION
from tests.helpers import assert_close, make_small_adata, make_small_counts, to_array

FIXTURES = Path(__file__).with_name("models")


class OwnSmoother(IDWSmoother):
    pass


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.skimpute")), ids=lambda path: path.stem)
def test_released_formats_reproduce_their_output(path):
    """The files were written once, by `write_model_fixtures`, and must never be regenerated."""
    stored, model = np.load(path.with_suffix(".npz")), load_model(path)
    frame = pd.DataFrame(stored["counts"], columns=model.feature_names_in_)
    assert_close(model.transform(frame, batch=stored["batch"]), stored["transformed"])
    assert_close(
        impute(anndata.AnnData(frame), model=model, copy=True).layers["imputed"], stored["imputed"]
    )


def test_each_method_has_a_fixture_of_the_current_format():
    assert all(
        (FIXTURES / f"v{MODEL_FORMAT_VERSION}_{method}.skimpute").exists() for method in METHODS
    )


@pytest.mark.parametrize("method", METHODS)
def test_round_trip_is_exact(method, tmp_path):
    adata = make_small_adata()
    model = fit(adata, method)
    save_model(model, tmp_path / "a.skimpute")
    loaded = load_model(tmp_path / "a.skimpute")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(
        *(to_array(impute(adata, model=m, copy=True).layers["imputed"]) for m in (loaded, model))
    )


def test_own_component_must_be_trusted(tmp_path):
    save_model(
        TsImputer(smoother=OwnSmoother()).fit(make_small_counts()[0]), tmp_path / "a.skimpute"
    )
    with pytest.raises(ValueError, match=r"OwnSmoother.*trusted="):
        load_model(tmp_path / "a.skimpute")
    assert type(load_model(tmp_path / "a.skimpute", [OwnSmoother]).smoothers_[0]) is OwnSmoother


def test_truncated_and_later_files_are_rejected(tmp_path):
    path = tmp_path / "a.skimpute"
    path.write_bytes((FIXTURES / "v1_stacking.skimpute").read_bytes()[:5000])
    with pytest.raises(ValueError, match="truncated"):
        load_model(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            "metadata.json", json.dumps({"format": "skimpute model", "format_version": 2})
        )
    with pytest.raises(ValueError, match=r"format version 2.*Upgrade"):
        load_model(path)


def test_failed_save_leaves_existing_files(tmp_path):
    X, other, path = make_small_counts()[0], tmp_path / "counts.csv", tmp_path / "a.skimpute"
    other.write_text("mine")
    with pytest.raises(FileExistsError):
        save_model(TsImputer().fit(X), other)
    path.write_text("earlier")
    with pytest.raises(ValueError, match="cannot store"):
        save_model(TsImputer(smoother=FunctionTransformer(lambda X: X)).fit(X), path)
    assert (other.read_text(), path.read_text(), len(list(tmp_path.iterdir()))) == (
        "mine",
        "earlier",
        2,
    )


def test_stored_profiles_have_the_outlier_threshold_and_no_cells():
    profiles = TsImputer(random_state=0).fit(make_small_counts()[0])._profiles
    payload = pickle.dumps(profiles)
    assert b"csr_matrix" not in payload
    quartile, threshold = pickle.loads(payload).get_novelty_percentiles()
    assert (quartile, threshold) == profiles.get_novelty_percentiles()
    assert 0 <= quartile <= threshold
