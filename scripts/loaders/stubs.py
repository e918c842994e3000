"""Placeholders for the GPU libraries that an engine imports, and that judging never calls."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any


class Stub(type):
    """A class that has every attribute, and can be subclassed, subscripted or used to decorate."""

    def __getattr__(cls, name: str) -> "Stub":
        if name.startswith("__") or "_is_stub" not in vars(cls):
            raise AttributeError(name)
        return stub(name)

    def __call__(cls, *arguments: Any, **options: Any) -> Any:
        if "_is_stub" not in vars(cls):
            return super().__call__(*arguments, **options)
        if len(arguments) == 1 and isinstance(arguments[0], FunctionType):
            return arguments[0]
        return stub(cls.__name__)

    def __getitem__(cls, key: Any) -> "Stub":
        return cls

    def __iter__(cls) -> Iterator[Any]:
        return iter(())


def stub(name: str) -> Stub:
    return Stub(name, (), {"_is_stub": True})


class _StubModule(ModuleType):
    __version__ = "99.0.0"

    def __getattr__(self, name: str) -> Stub:
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, value := stub(name))
        return value


class _StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, is_stubbed: Callable[[str], bool]) -> None:
        self._is_stubbed = is_stubbed

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if not self._is_stubbed(name):
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return _StubModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def stub_modules(is_stubbed: Callable[[str], bool]) -> None:
    """From now on, importing a module whose full name passes the test gives a placeholder."""
    sys.meta_path.insert(0, _StubFinder(is_stubbed))


def is_within(name: str, packages: tuple[str, ...]) -> bool:
    return any(name == package or name.startswith(f"{package}.") for package in packages)
