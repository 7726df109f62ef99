"""Reading any supported file into memory."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import anndata
import numpy as np
import scipy.sparse as sp

from skimpute.io._arguments import ReadOptions
from skimpute.io._chunked_input import ChunkedInput, OrderedCells
from skimpute.io._count_layer import check_any_layer
from skimpute.io._errors import translate_read_errors
from skimpute.io._features import get_feature_types, get_gene_indices, log_other_features
from skimpute.io._registry import detect_input_format
from skimpute.io._samples import join_samples
from skimpute.utils import stack_rows

#: Larger feature sets, such as ATAC peaks, stay sparse.
_MAX_DENSE_FEATURES = 2000


def read(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    genome: str | None = None,
    cells_in: Literal["rows", "columns"] | None = None,
    gex_only: bool = True,
    keep_droplets: bool = False,
    assay: str | None = None,
) -> anndata.AnnData:
    """Read a file of counts into memory, as cells x genes.

    Names are kept as text, repeats included. A file with neither counts nor values from which they
    can be recovered is rejected.

    Parameters
    ----------
    path : path, or list of paths
        ``.h5ad``, ``.zarr``, ``.h5mu``, ``.loom``, ``.rds`` or ``.rda``; Cell Ranger's ``.h5``; an
        ``.mtx`` or a pipeline's directory; or a ``.csv``, ``.tsv``, ``.txt`` or ``.xlsx`` table.
        Text files may be gzipped. A list gives one AnnData with each sample's counts and ``obs``,
        the genes of any sample, and the names of the paths in ``obs["sample"]``.
    genome : str, optional
        Which to read, of a Cell Ranger output that has several.
    cells_in : {"rows", "columns"}, optional
        For a table or bare ``.mtx``. By default the names decide, and the choice is logged; if
        they do not, this must be given.
    gex_only : bool, default=True
        Move other features, such as antibodies and summary rows, from ``X`` to ``obsm``, under
        the name of their type. ``.h5ad`` and ``.zarr`` are returned as stored.
    keep_droplets : bool, default=False
        Keep the empty droplets of an unfiltered Cell Ranger output.
    assay : str, optional
        Of an R file: the assay, Seurat's ``"assay/layer"``, or the member of a list. By default
        the raw counts are found as among an AnnData's layers, and the choice is logged.

    Returns
    -------
    AnnData

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "counts.csv")
    ...     _ = path.write_text("gene,a,b,c\\nACTB,3,0,1\\nNA,0,2,0\\n")
    ...     adata = read(path, cells_in="columns")
    >>> adata.shape, list(adata.var_names)
    ((3, 2), ['ACTB', 'NA'])
    """
    options = ReadOptions(genome, cells_in, keep_droplets, assay=assay)
    if not isinstance(path, str | os.PathLike):
        with (
            join_samples([Path(item).expanduser() for item in path], options) as (
                obs,
                var,
                chunks,
            ),
            warnings.catch_warnings(),
        ):
            warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")
            adata = anndata.AnnData(sp.vstack(list(chunks), format="csr"), obs, var)
            return _move_other_features(adata) if gex_only else adata
    path = Path(path).expanduser()
    file_format = detect_input_format(path, options)
    with translate_read_errors(path):
        adata = file_format.read(path, options)
        if isinstance(adata, ChunkedInput):
            cells = OrderedCells(path, adata, keep_droplets, spill_chunk=lambda chunk: chunk)
            X = stack_rows(cells.iter_chunks(), cells.shape, cells.dtype, sparse=True)
            adata = anndata.AnnData(X, cells.obs, cells.var)
        check_any_layer(adata)
        return _move_other_features(adata) if gex_only and not file_format.annotate else adata


def _move_other_features(adata: anndata.AnnData) -> anndata.AnnData:
    """Move the features that are not genes to ``obsm``, under the name of their type."""
    genes = get_gene_indices(adata.var)
    if len(genes) == adata.n_vars:
        return adata
    log_other_features(adata.var, "Moved to obsm")
    feature_types = get_feature_types(adata.var)
    for feature_type in np.unique(np.delete(feature_types, genes)):
        features = adata[:, feature_types == feature_type]
        if features.n_vars <= _MAX_DENSE_FEATURES and features.var_names.is_unique:
            adata.obsm[feature_type] = features.to_df()
        else:
            adata.obsm[feature_type] = features.X.copy()
            adata.uns[feature_type] = features.var_names.to_numpy()
    return adata[:, genes].copy()
