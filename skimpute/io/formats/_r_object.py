"""R's serialised objects, which have to be exported from R."""

import json
from pathlib import Path

import anndata

from skimpute.io._arguments import ReadOptions


def reject_r_object(path: Path, options: ReadOptions) -> anndata.AnnData:
    """Raise an error with the R command that exports the counts of ``path``."""
    loaders = {".rds": "readRDS({})", ".h5seurat": "SeuratDisk::LoadH5Seurat({})"}
    loader = loaders.get(Path(path.name.lower().removesuffix(".gz")).suffix, "get(load({}))")
    # A JSON string is also a valid R string literal.
    load = loader.format(json.dumps(str(path), ensure_ascii=False))
    raise ValueError(
        f"{path} is an R object. Export its counts in R, and give the directory 'counts': x <- "
        f"{load}; "
        'DropletUtils::write10xCounts("counts", SeuratObject::LayerData(x, layer = "counts"), '
        'version = "3"). For a SingleCellExperiment, use counts(x) in place of LayerData(...).'
    )
