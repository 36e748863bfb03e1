"""A folder that appears whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# The signals that end a process unless it handles them. A Python handler cannot survive those of a
# crash, since it runs only after the faulting instruction has been tried again.
_HARMLESS = ("CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "WINCH")
_UNHANDLED = ("KILL", "BUS", "FPE", "ILL", "SEGV")
_FATAL = signal.valid_signals() - {signal.Signals[f"SIG{name}"] for name in _HARMLESS + _UNHANDLED}


def check_unused(out: Path, own: Path | None = None) -> None:
    if out.is_dir():
        if other := next((path for path in out.iterdir() if path != own), None):
            raise FileExistsError(f"{out} already holds {other.name}: give a new or empty folder")
    elif os.path.lexists(out):
        raise FileExistsError(f"{out} exists and is no folder: give a new or empty folder")
    elif not (home := _home(out)).is_dir():
        raise NotADirectoryError(f"{out} cannot be made, since {home} is no folder")


@contextmanager
def staged(out: Path, size: int) -> Iterator[Path]:
    """Gives a folder with room for `size` bytes, whose files become `out`'s if all goes well."""
    check_unused(out)
    home = _home(out)
    if (free := shutil.disk_usage(home).free) < size:
        raise OSError(f"{out} needs {size:,} bytes, and its disk has {free:,} free")
    folder = home / f"switchglu-partial-{secrets.token_hex(4)}"

    def stop(number: int, frame: object) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    # A signal that is ignored, as under nohup, or that the program handles, stays so.
    defaults = (signal.SIG_DFL, signal.default_int_handler)
    fatal = [number for number in _FATAL if signal.getsignal(number) in defaults]
    with _handling(fatal, stop):
        try:
            folder.mkdir()
            yield folder
            # Some file systems tell of a full disk only now.
            for path in folder.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            with _handling(fatal, signal.SIG_IGN):
                _publish(folder, out)
        except OSError as error:
            is_ours = str(error.filename or folder).startswith(str(folder))
            reason = (is_ours and error.strerror) or error
            raise OSError(f"writing {out} failed, and nothing was kept: {reason}") from error
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _home(out: Path) -> Path:
    """The nearest thing that exists, which is on the disk that `out` will be on."""
    return next(path for path in (out, *out.parents) if os.path.lexists(path))


def _publish(folder: Path, out: Path) -> None:
    check_unused(out, own=folder)
    if folder.parent != out:
        out.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(out)
        return
    # A folder that exists may be a mount point, or a shell's own, and so is not replaced.
    moved = []
    try:
        for path in sorted(folder.iterdir(), key=lambda path: path.name == "config.json"):
            moved.append(path.rename(out / path.name))  # noqa: PERF401
    except OSError:
        for path in moved:
            path.unlink()
        raise


@contextmanager
def _handling(numbers: list[signal.Signals], handler: Any) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
