"""The `switchglu` command."""

import signal
import sys
import warnings
from typing import Annotated, NoReturn

import typer

from .. import __version__
from .bench import bench
from .chat import chat
from .generate import generate
from .inspect import inspect
from .models import ERASE_LINE
from .perplexity import perplexity
from .quantize import quantize
from .serve import serve
from .terminal import printable

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(bench)
app.command()(chat)
app.command()(generate)
app.command()(inspect)
app.command()(perplexity)
app.command()(quantize)
app.command()(serve)


@app.callback(invoke_without_command=True)
def overview(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Fused kernels for the expert layers of quantized Mixture-of-Experts models."""
    if version or context.invoked_subcommand is None:
        print(f"switchglu {__version__}" if version else context.get_help())
        raise typer.Exit


def main() -> NoReturn:
    """Runs the command, and turns whatever the user can mend into one line."""
    # Python's own handler would wait for a benchmark to return from C++.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.showwarning = _show_warning
    try:
        sys.exit(app(prog_name="switchglu", standalone_mode=False))
    except MemoryError:
        _fail("out of memory")
    except (ValueError, OSError, RuntimeError) as error:
        _fail(str(error))
    except Exception as error:
        # Typer's usage errors have no public base class that all its releases share.
        if not hasattr(error, "format_message"):
            raise
        _fail(error.format_message(), status=2)


def _show_warning(message: Warning | str, *origin: object, **more: object) -> None:
    start = ERASE_LINE if sys.stderr.isatty() else ""  # It may show the progress of loading.
    print(f"{start}switchglu: warning: {printable(str(message))}", file=sys.stderr)


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"switchglu: error: {printable(message)}", file=sys.stderr)
    sys.exit(status)
