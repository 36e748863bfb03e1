"""The program that renders a chat template, which is a stranger's code.

Jinja's sandbox keeps a template from Python's objects, but not from looping or allocating without
end. So it runs in a process of its own, which the kernel bounds. The first line of input is the
template, each further one holds variables, and each of those gets a line back; all are JSON.
"""

import functools
import json
import resource
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar, NoReturn

from jinja2 import Template, TemplateError, meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_SECONDS = 2
MAX_BYTES = 1 << 30
MAX_CHARACTERS = 32 << 20


class _GenerationTag(Extension):
    """Marks the assistant's text for training, and renders as its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _refuse(message: object) -> NoReturn:
    raise TemplateError(str(message))


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _compile(source: str) -> tuple[Template, list[str]]:
    """Also gives the names of the variables that the template reads."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    names = meta.find_undeclared_variables(environment.parse(source))
    return environment.from_string(source), sorted(names)


def _answer(
    compiled: Callable[[], tuple[Template, list[str]]], variables: dict[str, Any]
) -> dict[str, object]:
    try:
        template, names = compiled()
        text = template.render(variables)
    except MemoryError:
        return {"error": f"it needs more than {MAX_BYTES >> 20} MiB"}
    except Exception as error:
        return {"error": str(error)[:1000]}
    if len(text) > MAX_CHARACTERS:
        return {"error": f"it gave {len(text)} characters: expected at most {MAX_CHARACTERS}"}
    return {"text": text, "variables": names}


def _main() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or soft > MAX_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, hard))
    for number in (signal.SIGPIPE, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)

    source = json.loads(sys.stdin.readline() or '""')
    compiled = functools.cache(lambda: _compile(source))
    for line in sys.stdin:
        # The timer counts processor time, so a busy machine does not trip it. It ends the process.
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        print(json.dumps(_answer(compiled, json.loads(line))), flush=True)


if __name__ == "__main__":
    _main()
