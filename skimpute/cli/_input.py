"""The options that select and describe the input, which all commands but ``demo`` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import anndata

from skimpute._anndata import AnnDataSource
from skimpute.cli._console import ProgressCallback
from skimpute.cli._settings import parse_batch_keys
from skimpute.io import ReadOptions, detect_input_format, open_samples


class InputOptions(NamedTuple):
    """The inputs' paths and options."""

    sources: tuple[Path, ...]
    layer: str | None
    batch_key: tuple[str, ...]
    count_type: str
    genome: str | None
    cells_in: str | None
    keep_droplets: bool
    assay: str | None

    def get_read_options(self, temporary_directory: Path | None = None) -> ReadOptions:
        """Return the options of the reader."""
        return ReadOptions(
            self.genome, self.cells_in, self.keep_droplets, temporary_directory, self.assay
        )

    def describe(self) -> str:
        """Return the paths, for messages."""
        return ", ".join(map(str, self.sources))

    def build_source(
        self, adata: anndata.AnnData, hidden_column: str | None = None
    ) -> AnnDataSource:
        """Validate the opened input."""
        formats = [detect_input_format(path, self.get_read_options()) for path in self.sources]
        keep_droplets = self.keep_droplets or all(entry.is_pipeline_output for entry in formats)
        return AnnDataSource(
            adata,
            self.layer if len(self.sources) == 1 else None,
            parse_batch_keys(self.batch_key, adata.obs),
            keep_droplets,
            self.count_type,
            hidden_column,
        )


def pop_input_options(options: dict[str, Any]) -> InputOptions:
    """Remove the input's options from a command's ``options``, and return them."""
    return InputOptions(*(options.pop(name) for name in InputOptions._fields))


@contextmanager
def open_source(
    inputs: InputOptions,
    log_progress: ProgressCallback,
    temporary_directory: Path | None = None,
    hidden_column: str | None = None,
) -> Iterator[AnnDataSource]:
    """Open and validate the input. No automatic batch reveals ``hidden_column``."""
    log_progress(f"Reading {inputs.describe()}")
    with open_samples(
        inputs.sources, inputs.get_read_options(temporary_directory), inputs.layer
    ) as (adata, _):
        yield inputs.build_source(adata, hidden_column)
