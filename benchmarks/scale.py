"""A million cells from file to file. It needs 45 GB in the directory for temporary files."""

import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.common import print_table
from benchmarks.measure import measure, run_in_subprocess
from benchmarks.simulation import AtlasSimulator
from skimpute.cli import main

RUNS = {
    "tsimpute": [],
    "cpari": ["--set", "n_top_genes=2000"],
    "stacking": ["--genes", ",".join(f"gene{j}" for j in range(200))],
}


def _time_file_to_file(method, source):
    output = source.with_name("out.h5ad")
    line = ["impute", str(source), "-o", str(output), "--method", method, "-q", *RUNS[method]]
    seconds, memory = run_in_subprocess(measure, main, line)
    print(method, source.name, seconds, memory, file=sys.stderr, flush=True)
    output.unlink()
    return seconds, memory


def run_million():
    if shutil.disk_usage(tempfile.gettempdir()).free < 45e9:
        sys.exit(f"45 GB must be free in {tempfile.gettempdir()}; set TMPDIR to another disk.")
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        sources = [Path(directory, f"{size}.h5ad") for size in (100_000, 1_000_000)]
        for source in sources:
            AtlasSimulator().write(source, int(source.stem))
        for method in RUNS:
            (small, _), (large, memory) = (_time_file_to_file(method, path) for path in sources)
            rows.append(
                {
                    "Method": method,
                    "100,000 cells, s": small,
                    "A million, s": large,
                    "Ratio": large / small,
                    "Peak GB": memory,
                }
            )
    print_table(rows)
