"""Model files."""

import io
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import config_context
from sklearn.frozen import FrozenEstimator
from sklearn.preprocessing import FunctionTransformer

from skimpute import (
    BlockAutoencoder,
    IDWSmoother,
    StackingDenoiser,
    TsImputer,
    fit,
    impute,
    load_model,
    save_model,
)
from skimpute.adapters import METHODS
from skimpute.io.models._file import MODEL_FORMAT_VERSION
from tests.helpers import (
    IMPUTER_CLASSES,
    assert_close,
    get_reference_path,
    load_reference_dataset,
    make_continuous_counts,
    make_small_adata,
    make_small_counts,
    to_array,
)

FIXTURES = Path(__file__).with_name("models")


class OwnSmoother(IDWSmoother):
    pass


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("*.skimpute")), ids=lambda path: path.stem)
def test_released_formats_reproduce_their_output(path):
    """The files were written once, by `write_model_fixtures`, and must never be regenerated."""
    stored, model = np.load(path.with_suffix(".npz")), load_model(path)
    frame = pd.DataFrame(stored["counts"], columns=model.feature_names_in_)
    assert_close(model.transform(frame, batch=stored["batch"]), stored["transformed"])
    with pytest.warns(UserWarning, match="none is given now"):
        expected = model.transform(frame)
    reordered = anndata.AnnData(frame.iloc[:, ::-1])
    assert_close(
        impute(reordered, FrozenEstimator(model), copy=True).layers["imputed"][:, ::-1], expected
    )


@pytest.mark.slow
@pytest.mark.parametrize("directory", ["models_v1", "models_v2"])
def test_stored_samples_reproduce_their_output(directory, tmp_path):
    paths = sorted(get_reference_path("stored", directory).glob("*.skimpute"))
    assert len(paths) >= 6
    for path in paths:
        stored, model = np.load(path.with_suffix(".npz")), load_model(path)
        save_model(model, tmp_path / path.name, include_training_data=True)
        for loaded in (model, load_model(tmp_path / path.name)):
            actual = loaded.transform(stored["X"], batch=stored.get("batch"))
            np.testing.assert_allclose(to_array(actual), stored["expected"], atol=1e-4)


def test_default_file_has_no_cell_and_no_batch_label(tmp_path):
    X, path = make_continuous_counts()[:577], tmp_path / "a.skimpute"
    denoiser = StackingDenoiser(random_state=0).fit(
        X, batch=np.resize(["patient-x", "patient-y"], 577)
    )
    save_model(denoiser, path)
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == ["metadata.json", "arrays.npz"]
        assert b"patient" not in archive.read("metadata.json")
        arrays = dict(np.load(io.BytesIO(archive.read("arrays.npz"))))
    assert all(
        not {577, 578} & set(array.shape) and "patient" not in str(array)
        for array in arrays.values()
    )
    assert_close(load_model(path).transform(X), denoiser.transform(X))


@pytest.mark.parametrize("estimator_class", IMPUTER_CLASSES)
def test_imputer_is_saved_only_with_its_training_data(estimator_class, tmp_path):
    imputer, path = estimator_class().fit(make_small_counts()[0]), tmp_path / "a.skimpute"
    with pytest.raises(ValueError, match=r"would reveal.*include_training_data=True"):
        save_model(imputer, path)
    assert not list(tmp_path.iterdir())
    save_model(imputer, path, include_training_data=True)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("genes", [pd.Index(["g1", "g2"]), pd.Series(["g1", "g2"]), range(1, 3)])
def test_ordinary_parameters_need_no_trust(genes, tmp_path):
    frame = pd.DataFrame(to_array(make_small_counts()[0])).add_prefix("g")
    denoiser = StackingDenoiser(
        genes, candidates={"network": BlockAutoencoder(max_epochs=2, device=torch.device("cpu"))}
    )
    with config_context(enable_metadata_routing=True):
        denoiser.set_fit_request(batch=False)
    save_model(denoiser.fit(frame), tmp_path / "a.skimpute", include_training_data=True)
    assert_close(load_model(tmp_path / "a.skimpute").transform(frame), denoiser.transform(frame))


@pytest.mark.slow
def test_loading_a_denoiser_imports_neither_torch_nor_skops():
    code = f"import sys, skimpute; skimpute.load_model({str(FIXTURES / 'v2_stacking.skimpute')!r})"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert not {{'torch', 'skops'}} & set(sys.modules)"],
        check=True,
    )


def read_archive(path):
    with zipfile.ZipFile(path) as archive:
        arrays = dict(np.load(io.BytesIO(archive.read("arrays.npz"))))
        return json.loads(archive.read("metadata.json")), arrays


def write_archive(path, manifest, arrays):
    np.savez(buffer := io.BytesIO(), **arrays)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("metadata.json", json.dumps(manifest))
        archive.writestr("arrays.npz", buffer.getvalue())
    return path


def test_array_of_another_shape_is_rejected(tmp_path):
    manifest, arrays = read_archive(FIXTURES / "v2_stacking.skimpute")
    path = write_archive(tmp_path / "a.skimpute", manifest, arrays | {"3": arrays["3"][1:]})
    with pytest.raises(ValueError, match=r"damaged.*shape"):
        load_model(path)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_nan_array_is_rejected_or_only_describes_genes_without_a_fit(method, tmp_path):
    manifest, arrays = read_archive(path := FIXTURES / f"v2_{method}.skimpute")
    names = [name for name, array in arrays.items() if array.dtype.kind == "f" and array.size]
    damaged = ((manifest, arrays | {name: arrays[name] * np.nan}) for name in names)
    assert count_rejected_files(path, damaged, tmp_path) >= (method == "stacking" or 0.75) * len(
        names
    )


def count_rejected_files(path, contents, directory):
    """Return how many ``contents`` are rejected; any other must give the output of ``path``."""
    stored, errors = np.load(path.with_suffix(".npz")), []
    for manifest, arrays in contents:
        try:
            model = load_model(write_archive(directory / "a.skimpute", manifest, arrays))
        except ValueError as error:
            errors.append(str(error))
            continue
        frame = pd.DataFrame(stored["counts"], columns=model.feature_names_in_)
        assert_close(model.transform(frame, batch=stored["batch"]), stored["transformed"])
    assert all("damaged" in message for message in errors)
    return len(errors)


def iter_entries(node):
    """Yield each object of a manifest with each of its keys; of a list, only the first member's."""
    if isinstance(node, list) and node:
        yield from iter_entries(node[0])
    elif isinstance(node, dict) and "__kind__" not in node:
        for key in list(node):
            yield node, key
            yield from iter_entries(node[key])


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_deleted_manifest_key_never_changes_the_result(method, tmp_path):
    manifest, arrays = read_archive(path := FIXTURES / f"v2_{method}.skimpute")

    def iter_contents():
        for node, key in iter_entries(manifest["state"]):
            original = dict(node)
            del node[key]
            yield manifest, arrays
            node.clear()
            node.update(original)

    assert count_rejected_files(path, iter_contents(), tmp_path) > 100


def iter_profiles(arrays, n_genes):
    for array in arrays.values():
        if array.ndim == 2 and n_genes in array.shape and min(array.shape) > 1:
            yield from array if array.shape[1] == n_genes else array.T


@pytest.mark.slow
def test_default_file_has_no_counts_and_no_profile_that_covers_its_cells(tmp_path):
    X = load_reference_dataset("worm_neuron", 3)[0]
    denoiser = StackingDenoiser(random_state=0).fit(X[::2])
    save_model(denoiser, path := tmp_path / "a.skimpute")
    is_covered = np.zeros(X.shape[0], bool)
    for counts in (X, X[:, denoiser.model_.parts[0].genes]):
        profiles = list(iter_profiles(read_archive(path)[1], counts.shape[1]))
        assert len(profiles) > 20
        for profile in profiles:
            excess = counts.data > profile[counts.indices]
            is_covered |= np.bincount(counts.tocoo().row, excess, len(is_covered)) == 0
            # Sums of counts are multiples of one unit, at any scale.
            values = np.unique(profile[profile > 0])
            multiples = values[:50] / values[0]
            assert multiples[-1] < 2 or not np.allclose(multiples, multiples.round(), atol=0.01)
    assert is_covered[::2].mean() == pytest.approx(is_covered[1::2].mean(), abs=0.02)


@pytest.mark.parametrize("parameter", ["neighbors__n_neighbors", "diffusion__n_steps"])
def test_metacells_are_saved_only_with_training_data(parameter, tmp_path):
    denoiser = StackingDenoiser(random_state=0).set_params(**{parameter: 3})
    denoiser.fit(X := make_continuous_counts())
    assert denoiser.weights_[parameter.partition("__")[0]].any()
    with pytest.raises(ValueError, match=r"metacells.*include_training_data"):
        save_model(denoiser, tmp_path / "a.skimpute")
    save_model(denoiser, path := tmp_path / "a.skimpute", include_training_data=True)
    assert_close(load_model(path).transform(X), denoiser.transform(X))


def test_counts_of_an_earlier_file_are_not_saved_by_default(tmp_path):
    with pytest.raises(ValueError, match="summed counts of clusters"):
        save_model(load_model(FIXTURES / "v2_stacking.skimpute"), tmp_path / "a.skimpute")


@pytest.mark.parametrize("method", METHODS)
def test_fitted_arrays_are_read_only(method):
    estimator = METHODS[method](random_state=0).fit(make_small_counts()[0])
    for fitted in (estimator, pickle.loads(pickle.dumps(estimator, protocol=4))):
        with pytest.raises(ValueError, match="read-only"):
            fitted.genes_[0] = 1


def test_each_method_has_a_fixture_of_the_current_format():
    assert all(
        (FIXTURES / f"v{MODEL_FORMAT_VERSION}_{method}.skimpute").exists() for method in METHODS
    )


@pytest.mark.parametrize("method", METHODS)
def test_round_trip_is_exact(method, tmp_path):
    adata = make_small_adata()
    model = fit(adata, method)
    save_model(model, tmp_path / "a.skimpute", include_training_data=True)
    loaded = load_model(tmp_path / "a.skimpute")
    assert loaded.get_params() == model.get_params()
    np.testing.assert_array_equal(
        *(to_array(impute(adata, model=m, copy=True).layers["imputed"]) for m in (loaded, model))
    )


def test_own_component_must_be_trusted(tmp_path):
    save_model(
        TsImputer(smoother=OwnSmoother()).fit(make_small_counts()[0]),
        tmp_path / "a.skimpute",
        include_training_data=True,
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
            "metadata.json", json.dumps({"format": "skimpute model", "format_version": 3})
        )
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        load_model(path)


def test_failed_save_leaves_existing_files(tmp_path):
    X, other, path = make_small_counts()[0], tmp_path / "counts.csv", tmp_path / "a.skimpute"
    other.write_text("mine")
    with pytest.raises(FileExistsError):
        save_model(TsImputer().fit(X), other)
    path.write_text("earlier")
    with pytest.raises(ValueError, match="cannot store"):
        save_model(
            TsImputer(smoother=FunctionTransformer(lambda X: X)).fit(X),
            path,
            include_training_data=True,
        )
    assert (other.read_text(), path.read_text(), len(list(tmp_path.iterdir()))) == (
        "mine",
        "earlier",
        2,
    )
