"""Progress and failures, on standard error."""

import sys
import time
import traceback

_START = time.monotonic()


def progress(text: str) -> None:
    print(f"[{time.monotonic() - _START:5.1f} s] {text}", file=sys.stderr, flush=True)


def failure(what: str, error: Exception) -> str:
    """Prints the whole traceback, and returns one line for the report."""
    progress(f"{what} failed:\n{''.join(traceback.format_exception(error))}")
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
