"""The options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

PATH = click.Path(path_type=Path, readable=False)
TRACEBACK_OPTION = click.option(
    "--traceback", is_flag=True, expose_value=False, help="Print the traceback of an error."
)
QUIET_OPTION = click.option("--quiet", "-q", is_flag=True, help="Hide progress.")
FORCE_OPTION = click.option("--force", is_flag=True, help="Replace an existing output.")
METHOD_OPTION = click.option(
    "--method",
    type=click.Choice(["tsimpute", "cpari", "stacking"]),
    help="Default: stacking for UMI counts, otherwise cpari.",
)
PROCESSES_OPTION = click.option(
    "--jobs", "-j", type=int, metavar="N", help="Processes. Default: 1."
)
COMMON_OPTIONS = (
    click.option(
        "--seed",
        default=0,
        type=click.IntRange(0, 2**32 - 1),
        metavar="N",
        help="Fixes the result. Default: 0.",
    ),
    QUIET_OPTION,
    TRACEBACK_OPTION,
)
ESTIMATOR_OPTIONS = (
    METHOD_OPTION,
    click.option(
        "--genes",
        multiple=True,
        metavar="LIST",
        help="stacking: write only these genes (A,B,C or a file of names).",
    ),
    click.option(
        "--extra-genes",
        multiple=True,
        metavar="LIST",
        help="Impute these genes too (A,B,C or a file of names).",
    ),
    click.option(
        "--set",
        "settings",
        multiple=True,
        metavar="NAME=VALUE",
        help="Set any parameter, nested ones too.",
    ),
    click.option(
        "--device", metavar="NAME", help="Where the autoencoder trains: auto, cpu or cuda."
    ),
    click.option(
        "--jobs", "-j", type=int, metavar="N", help="Threads. Default: all cores, up to 8."
    ),
)
FILE_OPTIONS = (
    click.argument("sources", metavar="INPUT...", type=PATH, nargs=-1, required=True),
    click.option("--layer", metavar="NAME", help="The layer that holds counts; 'raw' means .raw."),
    click.option("--assay", metavar="NAME", help="The assay of an R object that holds counts."),
    click.option("--genome", metavar="NAME", help="Which genome of a Cell Ranger output to read."),
    click.option(
        "--cells-in", type=click.Choice(["rows", "columns"]), help="Where a table has its cells."
    ),
    click.option("--keep-droplets", is_flag=True, help="Treat empty droplets as cells."),
)
INPUT_OPTIONS = (
    *FILE_OPTIONS,
    click.option(
        "--batch-key",
        multiple=True,
        metavar="COLUMNS",
        help="Columns of obs with samples or conditions (A,B), or none. Default: auto.",
    ),
    click.option(
        "--count-type",
        type=click.Choice(["auto", "umi", "reads"]),
        default="auto",
        help="What the values are; TPM counts as reads. Default: auto.",
    ),
)


def apply_options(*decorators: Callable[..., Any]) -> Callable[..., Any]:
    """Return one decorator that applies click's ``decorators``, in the order of the help."""

    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply
