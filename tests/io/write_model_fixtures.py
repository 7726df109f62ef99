"""Writes a new format version's fixtures: ``python -m tests.io.write_model_fixtures``."""

from pathlib import Path

import anndata
import numpy as np

from skimpute import fit, save_model
from skimpute.adapters import METHODS
from skimpute.io.models._file import MODEL_FORMAT_VERSION
from skimpute.metrics import append_null_genes
from tests.helpers import make_small_counts


def write_model_fixtures(directory):
    counts, _ = make_small_counts(160, 60)
    batch = np.arange(160) % 2
    adata = anndata.AnnData(
        append_null_genes(counts, 4, min_mean=1, fold_change=1 + 3 * batch, random_state=0)
    )
    adata.obs["batch"], adata.var_names = batch, [f"gene{j}" for j in range(64)]
    frame = adata[120:].to_df()
    for method in METHODS:
        path = directory / f"v{MODEL_FORMAT_VERSION}_{method}.skimpute"
        if not path.exists():
            save_model(model := fit(adata[:120], method), path, include_training_data=True)
            np.savez_compressed(
                path.with_suffix(".npz"),
                counts=frame.to_numpy(),
                batch=batch[120:],
                transformed=model.transform(frame, batch=batch[120:]),
            )


if __name__ == "__main__":
    write_model_fixtures(Path(__file__).with_name("models"))
