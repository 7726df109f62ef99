"""Opening any supported file so that its counts stay on disk."""

import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, cast

import anndata
import h5py

from skimpute.io._arguments import ReadOptions
from skimpute.io._chunked_input import ChunkedInput, OrderedCells
from skimpute.io._errors import translate_read_errors
from skimpute.io._features import get_gene_indices
from skimpute.io._limits import check_size
from skimpute.io._registry import detect_input_format
from skimpute.io._store import configure_writes, open_store, write_chunked_h5ad
from skimpute.io._store_checks import check_stored_sizes
from skimpute.io.formats._anndata_store import has_backed_layout, open_backed
from skimpute.utils import CSR, take_columns

#: Receives the shape of a chunked input and the gene counts of its first cells; may raise.
Preview = Callable[[tuple[int, int], CSR], None]


@contextmanager
def open_anndata(
    path: Path, options: ReadOptions, preview: Preview | None = None
) -> Iterator[tuple[anndata.AnnData, Path | None]]:
    """Yield a file's AnnData with all features, and the path of the store that backs it.

    Tables and R objects are loaded into memory. Other formats without access by row are converted
    to a temporary ``.h5ad``. That takes minutes for an atlas, so ``preview`` is called first for a
    pipeline's output whose barcodes are all cells.
    """
    file_format = detect_input_format(path, options)
    with ExitStack() as stack:
        store_path, content = path, None
        if not file_format.annotate:
            directory = tempfile.TemporaryDirectory(
                dir=options.temporary_directory, ignore_cleanup_errors=True
            )
            store_path = Path(stack.enter_context(directory), "counts.h5ad")
            options = options._replace(temporary_directory=store_path.parent)
            with translate_read_errors(path):
                if file_format.convert:
                    with open_store(store_path, "w") as target, configure_writes():
                        file_format.convert(path, target)
                else:
                    content = file_format.read(path, options)
        if isinstance(content, ChunkedInput):
            _convert_to_h5ad(path, _preview_input(path, content, preview), store_path, options)
            content = None
        if content is not None:
            yield content, None
            return
        with translate_read_errors(path):
            root = stack.enter_context(open_store(store_path))
            is_current = has_backed_layout(root)
            check_stored_sizes(root, store_path)
            adata = open_backed(root) if is_current else cast(Any, file_format.read(path, options))
        check_size(path, *adata.shape)
        yield adata, store_path if is_current else None


def _preview_input(path: Path, content: ChunkedInput, preview: Preview | None) -> ChunkedInput:
    with translate_read_errors(path):
        head = list(islice(content.chunks, 1))
    if preview and head and content.is_filtered(chunk := head[0][1]):
        shape = len(content.obs), len(content.var)
        preview(shape, take_columns(chunk, get_gene_indices(content.var)))
    return content._replace(chunks=chain(head, content.chunks))


def _convert_to_h5ad(path: Path, content: ChunkedInput, target: Path, options: ReadOptions) -> None:
    spill_path = target.with_name("chunks.h5")
    # All spilled chunks stay open, so an HDF5 chunk cache or cached indptr would grow with the
    # file.
    with translate_read_errors(path), h5py.File(spill_path, "w", rdcc_nbytes=0) as file:

        def spill_chunk(chunk: CSR) -> Any:
            anndata.io.write_elem(file, name := uuid.uuid4().hex, chunk)
            return anndata.io.sparse_dataset(file[name], should_cache_indptr=False)

        cells = OrderedCells(path, content, options.keep_droplets, spill_chunk)
        write_chunked_h5ad(target, cells.obs, cells.var, cells.iter_chunks())
    spill_path.unlink()
