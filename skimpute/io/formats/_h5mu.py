"""The RNA modality of a MuData file."""

import logging
import re
from pathlib import Path

import anndata
import h5py

from skimpute.io._arguments import ReadOptions
from skimpute.io._errors import translate_layout_errors
from skimpute.io._store_checks import check_stored_sizes

_RNA_NAME = re.compile(r"(sc|sn|m)?rna|gex|gene[-_ ]?expression|transcriptom.*", re.IGNORECASE)


def read_h5mu(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Read the RNA modality, with the columns of the shared ``obs`` that it lacks."""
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
        slots = ("X", "obs", "var", "uns", "obsm", "varm", "obsp", "varp", "layers", "raw")
        adata = anndata.AnnData(
            **{slot: anndata.io.read_elem(group[slot]) for slot in slots if slot in group}
        )
        shared = anndata.io.read_elem(file["obs"]) if "obs" in file else adata.obs
    if shared.index.is_unique:
        for column in shared.columns.difference(adata.obs.columns, sort=False):
            if column.partition(":")[0] not in modalities:
                adata.obs[column] = shared[column].reindex(adata.obs_names).array
    logging.getLogger("skimpute").warning(
        f"{path.name}: reading only the modality {names[0]!r} of {modalities}."
    )
    return adata
