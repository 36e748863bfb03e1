"""A model's chat template."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .._files import read_object, read_text
from . import renderer


def find_template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    """The source, from the first of the three files that has one. An empty file is no template."""
    if (path := folder / "chat_template.jinja").is_file():
        source = read_text(path)
        return source if source.strip() else None
    found = tokenizer_config.get("chat_template")
    found = found or read_object(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list) and all(isinstance(each, dict) for each in found):
        found = {str(each.get("name")): each.get("template") for each in found}
    if isinstance(found, dict):
        if "default" not in found:
            raise ValueError(f"{folder} has the chat templates {list(found)}: expected a default")
        found = found["default"]
    if not isinstance(found, str | None):
        raise ValueError(f"{folder} has a {type(found).__name__} as chat_template: expected text")
    return found


class Rendering(NamedTuple):
    text: str
    variables: list[str]  # The names that the template reads, on any path through it.


class ChatTemplate:
    """Renders through `renderer`, started when first needed. Threads take turns."""

    def __init__(self, source: str) -> None:
        self.source = source
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, variables: dict[str, Any]) -> Rendering:
        with self._lock:
            line = self._ask(variables)
            if not line.endswith(b"\n"):
                status = self._stop()
                if status != -signal.SIGPROF:
                    raise RuntimeError(f"the chat template's process ended with status {status}")
                raise ValueError(
                    f"the chat template failed: it ran for more than {renderer.MAX_SECONDS} seconds"
                )
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise ValueError(f"the chat template failed: {answer['error']}")
        return Rendering(**answer)

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _ask(self, variables: dict[str, Any]) -> bytes:
        lines = [json.dumps(variables)]
        if self._process is None or self._process.poll() is not None:
            self._stop()
            lines.insert(0, json.dumps(self.source))
            # In a session of its own it does not hear Ctrl-C, and ends when its input does.
            self._process = subprocess.Popen(
                [sys.executable, renderer.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with suppress(BrokenPipeError):
            self._process.stdin.write("".join(f"{line}\n" for line in lines).encode())
            self._process.stdin.flush()
        return self._process.stdout.readline()

    def _stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with suppress(BrokenPipeError), process:
            process.kill()
        return process.returncode
