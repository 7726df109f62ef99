"""Progress, warnings and errors on standard error."""

import atexit
import errno
import gc
import logging
import os
import re
import signal
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias, cast

import click

ProgressCallback: TypeAlias = Callable[[str], None]
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
#: EX_SOFTWARE of sysexits.h.
_EXIT_INTERNAL_ERROR = 70
#: Allocations between two collections; Python's default is 700.
_GC_THRESHOLD = 50_000


def to_single_line(text: object) -> str:
    """Join lines, and keep control characters in users' names from reaching the terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(str(text).split()))


def format_error(error: Exception) -> tuple[str, int]:
    """Return the message and the exit status for an error."""
    if isinstance(error, click.ClickException):
        return f"error: {to_single_line(error.format_message())} See --help.", 2
    # Closing a half-written file raises errors of its own, which hide the first.
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, KeyboardInterrupt):
            return "interrupted; nothing was written.", 130
        # h5py gives some system errors only in the message.
        match = re.search(r"errno = (\d+)", str(cause))
        if (code := getattr(cause, "errno", None) or (match and int(match[1]))) in _DISK_ERRORS:
            reason = os.strerror(cast(int, code)).lower()
            return f"error: cannot write ({reason}); nothing was written. Free some disk space.", 1
        cause = cause.__context__
    from skimpute.utils import ParameterTypeError

    if not isinstance(
        error, ValueError | ParameterTypeError | OSError | MemoryError | EOFError | ImportError
    ):
        return (
            f"internal error: {type(error).__name__}: {to_single_line(error)}. This is a bug in "
            "skimpute; please report it with the output of --traceback.",
            _EXIT_INTERNAL_ERROR,
        )
    return f"error: {to_single_line(error) or 'out of memory.'}", 1


@contextmanager
def open_console(quiet: bool) -> Iterator[ProgressCallback]:
    """Yield a function that reports progress, and show warnings as plain lines, once each."""
    from numba.core import event

    context = click.get_current_context(silent=True)
    if context and context.obj and context.obj["owns_process"]:
        # Keep the cycle collector from rescanning the many objects that the imports create.
        gc.set_threshold(_GC_THRESHOLD)
        atexit.register(gc.freeze)
    emitted_messages: set[str] = set()

    def emit_once(message: str) -> None:
        if message not in emitted_messages:
            emitted_messages.add(message)
            click.echo(to_single_line(message), err=True)

    def log_progress(message: str) -> None:
        if not quiet:
            emit_once(message)

    class CompileListener(event.Listener):
        def on_start(self, _: Any) -> None:
            log_progress("Waiting for numba to compile. It is cached, so later runs start faster.")

        def on_end(self, _: Any) -> None:
            pass

    class LogHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            emit = log_progress if hasattr(record, "is_progress") else emit_once
            emit(record.getMessage())

    with ExitStack() as stack:
        stack.enter_context(event.install_listener("numba:compile", CompileListener()))
        stack.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: emit_once(f"Warning: {message}")
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "(Variable|Observation) names are not unique")
        logger, handler = logging.getLogger("skimpute"), LogHandler()
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        # Raise KeyboardInterrupt on these signals so that temporary files are deleted. A signal
        # that is ignored, as SIGHUP is under nohup, stays ignored.
        for number in (
            getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)
        ):
            if signal.getsignal(number) != signal.SIG_IGN:
                stack.callback(
                    signal.signal, number, signal.signal(number, signal.default_int_handler)
                )

        yield log_progress
