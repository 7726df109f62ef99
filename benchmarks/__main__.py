"""Regenerates the tables of docs/benchmarks.md and docs/papers.md.

Each part runs in a process of its own, and its table is stored and written to its page when it
finishes. A run that was interrupted resumes; after a complete one, the next starts anew.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Lock

ROOT = Path(__file__).parents[1]
STORE = ROOT / "build" / "benchmarks"
PAGES = [ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "papers.md"]
#: A page names a part as ``module.name``, for the function ``run_name`` in that module.
MARKER = re.compile(r"<!-- table (\S+) -->\n.*?<!-- end -->", re.DOTALL)
#: The parts of these modules measure time, so they run alone and with all cores.
TIMED_MODULES = ("speed", "scale")
_PROGRAM = """
import logging, warnings
warnings.simplefilter("ignore")
logging.disable()
from benchmarks.{} import run_{} as run
run()
"""
_PAGE_LOCK = Lock()


def write_pages(pages, store):
    """Replace the table of each part that has a stored result."""

    def format_table(match):
        if not (path := store / f"{match[1]}.md").exists():
            return match[0]
        return f"<!-- table {match[1]} -->\n\n{path.read_text('utf-8').strip()}\n\n<!-- end -->"

    with _PAGE_LOCK:
        for page in pages:
            page.write_text(MARKER.sub(format_table, page.read_text("utf-8")), "utf-8")


def run_part(name, timeout):
    """Store the table of a part, unless it is stored already; return whether it is."""
    if (path := STORE / f"{name}.md").exists():
        return True
    threads = (
        {}
        if name.startswith(TIMED_MODULES)
        else {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    )
    command, start = [sys.executable, "-c", _PROGRAM.format(*name.split("."))], time.perf_counter()
    try:
        output = subprocess.check_output(
            command, timeout=timeout, cwd=ROOT, env=os.environ | threads, text=True
        )
    except subprocess.SubprocessError as error:
        print(f"{name} failed: {type(error).__name__}", flush=True)
        return False
    # Some peers print their progress.
    table = "\n".join(line for line in output.splitlines() if line.startswith("|"))
    path.with_suffix(".partial").write_text(table, "utf-8")
    path.with_suffix(".partial").replace(path)
    write_pages(PAGES, STORE)
    print(f"{name}, in {time.perf_counter() - start:.0f} s\n{table}\n", flush=True)
    return True


def main():
    known = [name for page in PAGES for name in MARKER.findall(page.read_text("utf-8"))]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Default: all of {', '.join(known)}.")
    parser.add_argument("--timeout", type=float, default=3600, help="Seconds per part.")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {known}.")
    names = options.parts or known
    STORE.mkdir(parents=True, exist_ok=True)
    untimed = [name for name in names if not name.startswith(TIMED_MODULES)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(lambda name: run_part(name, options.timeout), untimed))
    results += [run_part(name, options.timeout) for name in names if name not in untimed]
    write_pages(PAGES, STORE)
    if not all(results):
        sys.exit("Some parts failed. Run the command again to retry them.")
    if not options.parts:
        shutil.rmtree(STORE)


if __name__ == "__main__":
    main()
