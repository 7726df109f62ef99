"""Timing a call, with the peak memory of its process."""

import multiprocessing
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import psutil


def measure(function, *arguments):
    """Return the seconds that a call takes, and this process's peak resident memory in GB."""
    process, done, peak = psutil.Process(), threading.Event(), [0]

    def poll_memory():
        while not done.wait(0.02):
            peak[0] = max(peak[0], process.memory_info().rss)

    watcher = threading.Thread(target=poll_memory, daemon=True)
    watcher.start()
    start = time.perf_counter()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = function(*arguments)
    seconds = time.perf_counter() - start
    peak[0] = max(peak[0], process.memory_info().rss)
    done.set()
    del result
    return seconds, peak[0] / 1e9


def run_in_subprocess(function, *arguments):
    """Call a function in a new process, so that no earlier run affects its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def time_command(*arguments):
    """Return the seconds of one skimpute command in a new process."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "skimpute", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start
