"""Imports the kernels in an engine's wheel without starting the engine."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType


def skip_init(package: str) -> None:
    """Makes a package's modules importable without running its `__init__.py`."""
    if package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(_find(package))


def import_file(name: str, package: str, file: str) -> ModuleType:
    """Imports one of a package's files as the top-level module `name`."""
    path = Path(str(_find(package).origin)).parent / file
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _find(package: str) -> ModuleSpec:
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(f"not installed: {package}")
    return spec
