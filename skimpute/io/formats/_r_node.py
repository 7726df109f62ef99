"""The parts of a serialised R object that hold counts and annotation, as parsed by rdata."""

import bz2
import gzip
import json
import lzma
import warnings
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import scipy.sparse as sp

from skimpute.utils import CSR, Array, check_sparse_structure, import_extra, to_narrowest_csr

#: The bit with which R marks a string as Latin-1.
_LATIN1_FLAG = 4
EXPORTED_COUNTS = (
    'as(if (is(x, "Seurat")) SeuratObject::GetAssayData(x, "RNA", "counts") else '
    'SummarizedExperiment::assay(x), "CsparseMatrix")'
)
_ATOMIC_TYPES = ("STR", "INT", "REAL", "LGL")
#: R's compressions, by their magic bytes.
_OPENERS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda path: pa.input_stream(path, "zstd"),
}
#: Type codes that rdata lacks, and known ones with the same layout: the base namespace, an unbound
#: value, a package and a persistent reference. They occur only within functions.
_EQUIVALENT_TYPES = {250: 241, 252: 251, 248: 249, 247: 249}


def format_export_command(path: Path, expression: str) -> str:
    """Return the line of R that loads ``path`` as ``x``, and saves ``expression``."""
    name = path.name.lower().removesuffix(".gz")
    loader = {"rds": "readRDS({})", "h5seurat": "SeuratDisk::LoadH5Seurat({})"}.get(
        name.rpartition(".")[2], "mget(load({}))[[1]]"
    )
    # A JSON string is also a valid R string literal.
    load = loader.format(json.dumps(str(path), ensure_ascii=False))
    return f'x <- {load}; saveRDS({expression}, "counts.rds")'


class RNode:
    """A parsed R object, of which only the parts that are needed get converted."""

    def __init__(self, parsed: Any) -> None:
        self.parsed = parsed.referenced_object or parsed
        self.type = self.parsed.info.type.name

    @cached_property
    def slots(self) -> dict[str, "RNode"]:
        """The attributes, which include an S4 object's slots, without those that are NULL."""
        return _read_pairs(self.parsed.attributes)

    @property
    def class_name(self) -> str:
        """The first class, or else the type."""
        return str(self.slots["class"].get_vector()[0] if "class" in self.slots else self.type)

    def get_members(self) -> dict[str, "RNode"]:
        """Return the members of a list, a pair list or an environment, by name."""
        if self.type == "ENV":
            table = self.parsed.value.hash_table.value or [self.parsed.value.frame]
            return {name: node for pairs in table for name, node in _read_pairs(pairs).items()}
        if self.type != "VEC":
            return _read_pairs(self.parsed)
        members, names = {}, self.slots["names"].get_vector() if "names" in self.slots else None
        for index, value in enumerate(self.parsed.value):
            name = "" if names is None else names[index]
            # R allows empty and repeated names.
            is_valid = name and name not in members
            members[name if is_valid else f"{name or ''}[{index + 1}]"] = RNode(value)
        return members

    def get_vector(self) -> Any:
        """Return an atomic vector or a factor, without its names and dimensions."""
        values = self.parsed.value
        if self.type == "STR":
            return np.array(
                [
                    None
                    if item.value is None
                    else item.value.decode("latin-1" if item.info.gp & _LATIN1_FLAG else "utf-8")
                    for item in values
                ],
                object,
            )
        if "levels" in self.slots:
            # addNA() makes NA a level.
            codes, levels = pd.factorize(self.slots["levels"].get_vector())
            return pd.Categorical.from_codes(np.append(-1, codes)[np.ma.filled(values, 0)], levels)
        is_masked = np.ma.is_masked(values)
        return np.ma.filled(values.astype(float), np.nan) if is_masked else np.asarray(values)

    def get_columns(self, n_rows: int) -> dict[str, Any]:
        """Return the plain columns of a data frame of base R or Bioconductor."""
        members = self.slots.get("listData", self).get_members().items()
        return {
            name: pd.Categorical(node.get_vector()) if node.type == "STR" else node.get_vector()
            for name, node in members
            if node.type in _ATOMIC_TYPES and len(node.parsed.value) == n_rows
        }

    def is_matrix(self) -> bool:
        """Return whether this is a numeric matrix, or a data frame of numbers after any names."""
        if self.type == "VEC":
            columns = list(self.get_members().values())
            return (
                "row.names" in self.slots
                and len(columns) > 2
                and all(map(_is_numeric, columns[1:]))
            )
        if "dim" in self.slots:
            return _is_numeric(self) and len(self.slots["dim"].parsed.value) == 2
        return {"x", "Dim"} <= set(self.slots) and "uplo" not in self.slots

    def get_names(self, axis: int) -> Array | None:
        """Return the names of a matrix or data frame along ``axis``, if it has any."""
        if "row.names" in self.slots:
            columns = list(self.get_members().values())
            has_names = bool(columns) and not _is_numeric(columns[0])
            if axis == 1:
                return np.asarray(self.slots["names"].get_vector()[has_names:])
            node = self.slots["row.names"]
            node = columns[0] if node.type != "STR" and has_names else node
        elif names := self.slots.get("Dimnames", self.slots.get("dimnames")):
            node = RNode(names.parsed.value[axis])
        else:
            return None
        return (
            np.asarray(node.get_vector()) if node.type == "STR" or "levels" in node.slots else None
        )

    def get_counts(self) -> CSR:
        """Return a genes x cells matrix, for which `is_matrix` holds, as cells x genes."""
        if self.type == "VEC":
            columns = filter(_is_numeric, self.get_members().values())
            return to_narrowest_csr(np.array([column.get_vector() for column in columns]))
        if "dim" in self.slots:
            return to_narrowest_csr(self.get_vector().reshape(self.slots["dim"].get_vector()[::-1]))
        slots = {
            name: node.get_vector()
            for name, node in self.slots.items()
            if node.type in _ATOMIC_TYPES
        }
        values, shape = slots["x"], tuple(slots["Dim"][::-1])
        if "p" in slots:
            container, indices = (sp.csr_matrix, "i") if "i" in slots else (sp.csc_matrix, "j")
            check_sparse_structure(matrix := container((values, slots[indices], slots["p"]), shape))
            return to_narrowest_csr(matrix)
        if "i" in slots:
            return to_narrowest_csr(sp.csr_matrix((values, (slots["j"], slots["i"])), shape))
        return to_narrowest_csr(values.reshape(shape))


def _is_numeric(node: RNode) -> bool:
    return node.type in ("INT", "REAL") and "levels" not in node.slots


def _read_pairs(pair: Any) -> dict[str, RNode]:
    members = {}
    while pair is not None and pair.info.type.name == "LIST":
        if (node := RNode(pair.value[0])).type not in ("NILVALUE", "SYM"):
            members[RNode(pair.tag).parsed.value.value.decode()] = node
        pair = pair.value[1]
    return members


def _build_parser(data: memoryview) -> Any:
    """Return rdata's parser of R's default encoding, with `_EQUIVALENT_TYPES`."""
    from rdata.parser._parser import BYTECODE_SPECIAL_SET, DEFAULT_ALTREP_MAP
    from rdata.parser._xdr import ParserXDR

    bytecode_types = {member.value for member in BYTECODE_SPECIAL_SET}

    class Parser(ParserXDR):
        is_at_header = False

        def parse_R_object(self, *arguments: Any, **options: Any) -> Any:
            # Within byte code, a header that is given may be followed by other integers.
            self.is_at_header = options.get("info_int") not in bytecode_types
            return super().parse_R_object(*arguments, **options)

        def parse_int(self) -> int:
            value, is_header, self.is_at_header = super().parse_int(), self.is_at_header, False
            return _EQUIVALENT_TYPES.get(value, value) if is_header else value

    return Parser(data, expand_altrep=True, altrep_constructor_dict=DEFAULT_ALTREP_MAP)


def parse_r_file(path: Path) -> RNode:
    """Return the object of an ``.rds`` file, or the pair list of the objects of an ``.rda``."""
    rdata = import_extra("rdata", "rds")
    with path.open("rb") as file:
        head = file.read(8)
    opener = next((_OPENERS[magic] for magic in _OPENERS if head.startswith(magic)), pa.OSFile)
    parser = None
    try:
        with opener(str(path)) as file:
            data = file.read()
        start = 5 * data.startswith(b"RDX")
        with warnings.catch_warnings(action="ignore"):
            if not data.startswith(b"X\n", start):
                return RNode(rdata.parser.parse_data(data, extension=".rds").object)
            return RNode(
                (parser := _build_parser(memoryview(data)[start + 2 :])).parse_all().object
            )
    except (RuntimeError, LookupError, ValueError, AssertionError, lzma.LZMAError) as error:
        if parser is None or not parser.file.read(1):
            raise OSError(error) from error
        raise ValueError(
            f"{path} holds an R object that the rdata package cannot parse ({error!r}). Save only "
            f"its counts, in R: {format_export_command(path, EXPORTED_COUNTS)}"
        ) from error
