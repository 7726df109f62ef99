"""Finding the count matrix in the output directory of a pipeline."""

import logging
import os
import re
from itertools import islice
from pathlib import Path

from skimpute.io._arguments import ReadOptions
from skimpute.io._chunked_input import ChunkedInput
from skimpute.io._features import select_genome
from skimpute.io.formats._cellranger_h5 import read_cellranger_h5
from skimpute.io.formats._matrix_market import read_mtx
from skimpute.io.formats._name_lists import is_matrix_file, split_words

#: Deep enough for cellranger multi's ``outs/per_sample_outs/NAME/count/sample_filtered_...``.
_MAX_DEPTH = 6
_MAX_DIRECTORIES = 2000
_MAX_LISTED = 20
#: Words of the pipelines' own file and directory names. Any other word names a sample or genome.
_LAYOUT_WORDS = frozenset(
    (
        "mtx gz h5 matrix matrices outs out per sample count counts multi filtered unfiltered raw "
        "feature bc gene genes solo genefull exonoverintron ex50pas uniqueandmult em uniform "
        "rescue propunique cells x total mature nascent ambiguous cell nucleus spliced unspliced "
        "dge alevin af quant quants mat"
    ).split()
)
#: Directories of other matrices: STARsolo's junctions and velocity, and Cell Ranger's work files.
_SKIPPED_DIRECTORY = re.compile(r"SJ|Velocyto|SC_\w+_CS|analysis|\..*|__MACOSX")
#: Among the matrices of one sample, those that match each pattern in turn are preferred.
_PREFERENCES = (
    r"(?<![a-z])filtered",
    r"(^|/)gene/",
    r"\.total\.mtx",
    r"(^|/)(matrix|cells_x_genes)\.mtx",
    r"\.mtx",
)


def _list_matrices(directory: Path) -> list[Path]:
    """Return the matrices in ``directory`` itself, or else those below it."""
    matrices: dict[str, Path] = {}
    for parent, children, names in islice(os.walk(directory, followlinks=True), _MAX_DIRECTORIES):
        depth = len(Path(parent).relative_to(directory).parts)
        children[:] = sorted(
            c for c in children if depth < _MAX_DEPTH and not _SKIPPED_DIRECTORY.fullmatch(c)
        )
        for file in (Path(parent, name) for name in sorted(names)):
            if is_matrix_file(file) or re.fullmatch(r"[^.].*bc_matri(x|ces_h5)\.h5", file.name):
                # A matrix that is there both plain and gzipped is one matrix.
                matrices.setdefault(str(file).removesuffix(".gz"), file)
        if depth == 0 and any(map(is_matrix_file, matrices.values())):
            break
    return list(matrices.values())


def find_matrix(directory: Path, genome: str | None) -> Path:
    """Return the one count matrix in or below ``directory``."""
    files = {file.relative_to(directory).as_posix(): file for file in _list_matrices(directory)}
    if not files:
        raise ValueError(
            f"{directory} holds no count matrix (no matrix.mtx), and is not a Zarr store."
        )
    samples = {
        name: tuple(w for w in split_words(name) if w not in _LAYOUT_WORDS) for name in files
    }
    selected = []
    # A matrix without a sample name, such as the raw one of cellranger multi, is a last resort.
    for sample in dict.fromkeys(filter(None, samples.values())) or [()]:
        names = [
            name
            for name in files
            if samples[name] == sample or len(set(samples.values()) - {()}) == 1
        ]
        for pattern in _PREFERENCES:
            names = [name for name in names if re.search(pattern, name.lower())] or names
        selected += names
    by_genome = {files[name].parent.name: files[name] for name in selected}
    if (
        len(by_genome) == len(selected) > 1
        and all((file.parent / "genes.tsv").exists() for file in by_genome.values())
        and (genome is not None or "gene_bc_matrices" in str(files[selected[0]].resolve()))
    ):
        return by_genome[str(select_genome(directory, list(by_genome), genome))]
    if len(selected) > 1:
        listed = ", ".join(selected[:_MAX_LISTED]) + ", ..." * (len(selected) > _MAX_LISTED)
        raise ValueError(f"{directory} holds several matrices ({listed}); give the path of one.")
    return files[selected[0]]


def read_matrix_directory(path: Path, options: ReadOptions) -> ChunkedInput:
    """Open the count matrix in a pipeline's output directory."""
    matrix = find_matrix(path, options.genome)
    if matrix.parent != path:
        logging.getLogger("skimpute").warning(f"{path}: reading {matrix.relative_to(path)}.")
    return (read_mtx if is_matrix_file(matrix) else read_cellranger_h5)(matrix, options)
