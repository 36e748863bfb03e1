"""The layering that docs/architecture.md describes."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from switchglu import _core

ROOT = Path(__file__).parents[2]
SOURCE, PACKAGE = ROOT / "src", ROOT / "python" / "switchglu"
# A folder may include only those of a lower level.
LEVELS = {"core": 0, "formats": 1, "ops": 2, "cpu": 3, "cuda": 3, "families": 3}
LEVELS |= {"checkpoint": 4, "nn": 5, "engine": 6, "testing": 7, "c_api": 7}


def includes():
    files = [path for path in SOURCE.rglob("*") if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    return {
        str(path.relative_to(SOURCE)): re.findall(r'#include "(.+)"', path.read_text())
        for path in files
    }


def upward(graph):
    level = {name: LEVELS.get(name.partition("/")[0]) for name in graph}
    return [
        (name, header)
        for name, headers in graph.items()
        for header in headers
        if None not in (level[name], level.get(header))
        and level[header] >= level[name]
        and header.partition("/")[0] != name.partition("/")[0]
    ]


def imports():
    """Maps each module to those that it imports, inside functions too."""
    paths = {
        path.relative_to(PACKAGE).with_suffix("").parts: path for path in PACKAGE.rglob("*.py")
    }
    graph = {parts: set() for parts in paths}
    for parts, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = parts[: -node.level] + tuple(filter(None, (node.module or "").split(".")))
                for alias in node.names:
                    options = (
                        (*base, alias.name),
                        (*base, alias.name, "__init__"),
                        base,
                        (*base, "__init__"),
                    )
                    if alias.name != "_core":
                        graph[parts].add(next(each for each in options if each in paths))
    return graph


def test_each_folder_includes_only_those_below_it():
    graph = includes()
    assert {path.name for path in SOURCE.iterdir() if path.is_dir()} == LEVELS.keys()
    assert upward(graph) == []
    graph["cpu/backend.h"].append("cuda/backend.h")
    assert upward(graph) == [("cpu/backend.h", "cuda/backend.h")]


@pytest.mark.parametrize("read", [includes, imports])
def test_there_is_no_cycle(read):
    graph = read()
    assert len([*graphlib.TopologicalSorter(graph).static_order()]) >= len(graph) > 40
    first = next(name for name, used in graph.items() if set(used) & graph.keys())
    second = min(set(graph[first]) & graph.keys())
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(graph | {second: [first]}).prepare()


def test_a_family_is_named_in_one_file():
    paths = [*PACKAGE.rglob("*.py"), *(SOURCE / name for name in includes())]
    # The benchmark's shapes are published models, and a comment may give an example. GGUF calls a
    # kind of tokenizer after the first model that had it.
    code = {
        path: re.sub(r'//.*|""".*"""', "", path.read_text())
        for path in paths
        if not path.match("cli/shapes.py") and not path.match("text/gguf.py")
    }
    for family in _core.families():
        naming = [path for path, text in code.items() if f'"{family.name}"' in text]
        assert [path.parent.name for path in naming] == ["models"], family.name
