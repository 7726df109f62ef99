"""Finding the count matrix in the output directory of a pipeline."""

import logging
import os
import re
from itertools import chain, islice
from pathlib import Path, PurePath

from skimpute.io._arguments import ReadOptions
from skimpute.io._chunked_input import ChunkedInput
from skimpute.io._features import select_genome
from skimpute.io.formats._cellranger_h5 import read_cellranger_h5
from skimpute.io.formats._matrix_market import read_mtx
from skimpute.io.formats._name_lists import is_matrix_file

#: Deep enough for cellranger multi's ``outs/per_sample_outs/NAME/count/sample_filtered_...``.
_MAX_DEPTH = 6
_MAX_DIRECTORIES = 2000
_MAX_LISTED = 20
_MATRIX_NAME = r"((sample_)?(filtered|unfiltered|raw)[-_]?)?((feature|gene)_bc_)?matri(x|ces(_h5)?)"
#: The pipelines' own names. What remains of a path names a sample or a genome.
_LAYOUT_DIRECTORY = re.compile(
    rf"^(outs?|per_sample_outs|count|multi|solo\.out|gene(full\w*)?|(counts_|dge_)?(un)?filtered|raw|af_quant|quant|alevin)$|{_MATRIX_NAME}$|solo\.out$"
)
_LAYOUT_FILE = re.compile(
    rf"(count_matrix|{_MATRIX_NAME}|uniqueandmult-\w+|cells_x_genes(\.\w+)?|quants_mat|dge|(un)?spliced|ambiguous)?\.(mtx|h5)(\.gz)?$"
)
#: The parts of the counts in the output of kallisto's nac workflow.
_NAC_PARTS = ("mature", "nascent", "ambiguous")
#: Directories of other matrices: STARsolo's junctions and velocity, and Cell Ranger's work files.
_SKIPPED_DIRECTORY = re.compile(r"SJ|Velocyto|SC_\w+_CS|analysis|\..*|__MACOSX")
#: Among the matrices of one sample, those that match each pattern in turn are preferred.
_PREFERENCES = (
    r"(?<![a-z])filtered",
    r"(^|/)gene/",
    r"\.total\.mtx",
    r"cells_x_genes\.mtx",
    r"\.mature\.mtx",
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
            if is_matrix_file(file) or re.fullmatch(
                r"(?!.*probe_bc)[^.].*bc_matri(x|ces_h5)\.h5", file.name
            ):
                # A matrix that is there both plain and gzipped is one matrix.
                matrices.setdefault(str(file).removesuffix(".gz"), file)
        if depth == 0 and any(map(is_matrix_file, matrices.values())):
            break
    return list(matrices.values())


def get_sample_name(path: PurePath) -> str:
    """Return the parts of a matrix's ``path`` that are not a pipeline's own names."""
    parts = [
        part[: match.start()] if (match := pattern.search(part.lower())) else part
        for part, pattern in zip(
            path.parts, [_LAYOUT_DIRECTORY] * (len(path.parts) - 1) + [_LAYOUT_FILE], strict=False
        )
    ]
    return "/".join(filter(None, (part.strip("-_. ") for part in parts)))


def find_matrix(directory: Path, genome: str | None) -> Path:
    """Return the one count matrix in or below ``directory``."""
    files = {file.relative_to(directory).as_posix(): file for file in _list_matrices(directory)}
    if not files:
        raise ValueError(
            f"{directory} holds no count matrix (no matrix.mtx), and is not a Zarr store."
        )
    samples = {name: get_sample_name(PurePath(name)) for name in files}
    # Parse's all-sample has the cells of all samples, and each one's name.
    samples = {
        name: sample
        for name, sample in samples.items()
        if re.search(r"(^|/)all-(sample|well)$", sample)
    } or samples
    # Beside named samples, an unfiltered matrix without a name is their pool, as in cellranger
    # multi.
    samples = (
        {
            name: sample
            for name, sample in samples.items()
            if sample or not re.search("raw|unfiltered", name)
        }
        if any(samples.values())
        else samples
    )
    selected = []
    for sample in dict.fromkeys(samples.values()):
        names = [name for name in samples if samples[name] == sample]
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
        raise ValueError(
            f"{directory} holds several matrices ({listed}). Give the path of one, or several "
            f"paths to read them together."
        )
    return files[selected[0]]


def read_matrix_directory(path: Path, options: ReadOptions) -> ChunkedInput:
    """Open the count matrix in a pipeline's output directory."""
    matrix = find_matrix(path, options.genome)
    if matrix.parent != path:
        logging.getLogger("skimpute").warning(f"{path}: reading {matrix.relative_to(path)}.")
    if ".mature.mtx" not in matrix.name:
        return (read_mtx if is_matrix_file(matrix) else read_cellranger_h5)(matrix, options)
    logging.getLogger("skimpute").warning(
        f"{path}: summing kallisto's {', '.join(_NAC_PARTS)} counts."
    )
    parts = [
        read_mtx(matrix.with_name(matrix.name.replace(".mature.", f".{part}.")), options)
        for part in _NAC_PARTS
    ]
    return parts[0]._replace(
        n_values=sum(part.n_values for part in parts),
        chunks=chain.from_iterable(part.chunks for part in parts),
    )
