"""The RNA modality of a MuData file."""

import logging
import re
from pathlib import Path

import anndata
import h5py

from skimpute.io._errors import translate_layout_errors
from skimpute.io._store_checks import check_stored_sizes

_RNA_NAME = re.compile(r"(sc|sn|m)?rna|gex|gene[-_ ]?expression|transcriptom.*", re.IGNORECASE)


def convert_h5mu(path: Path, root: h5py.Group) -> None:
    """Copy the RNA modality to ``root``, with the columns of the shared ``obs`` that it lacks."""
    with h5py.File(path) as file, translate_layout_errors():
        check_stored_sizes(file, path)
        modalities = list(file["mod"])
        names = [name for name in modalities if _RNA_NAME.fullmatch(name)]
        if len(names) != 1:
            raise ValueError(
                f"{path} has the modalities {modalities}; expected exactly one named 'rna'. Save "
                "the RNA part with mdata[name].write_h5ad(...)."
            )
        group = file["mod"][names[0]]
        for slot in group:
            file.copy(group[slot], root)
        root.attrs.update({"encoding-type": "anndata", "encoding-version": "0.1.0"})
        obs = anndata.io.read_elem(group["obs"])
        shared = anndata.io.read_elem(file["obs"]) if "obs" in file else obs
    if shared.index.is_unique:
        for column in shared.columns.difference(obs.columns, sort=False):
            if column.partition(":")[0] not in modalities:
                values = shared[column].reindex(obs.index)
                # A text column with gaps can be stored only as categories.
                obs[column] = (
                    values.astype("category")
                    if values.dtype == object and values.hasnans
                    else values
                ).array
    anndata.io.write_elem(root, "obs", obs)
    logging.getLogger("skimpute").warning(
        f"{path.name}: reading only the modality {names[0]!r} of {modalities}."
    )
