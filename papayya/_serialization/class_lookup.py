"""Finds the class that a stored value names, among those already imported. Nothing is imported by name."""

import dataclasses
import sys
import weakref
from collections.abc import Iterator, Set
from typing import Any, get_args

from papayya._serialization.moved_classes import current_name

_found: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def name_of(cls: type) -> str:
    """The name to store for a class. It is remembered, so a class local to a function is found again."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    _found[name] = cls
    return name


def find_class(name: str, declared: Any = None) -> type | None:
    """The class with this stored name: one in the `declared` type, in its module, or where it moved."""
    name = current_name(name)
    module, _, qualname = name.partition(":")
    if namesakes := [cls for cls in _classes_in(declared) if cls.__qualname__ == qualname]:
        return min(namesakes, key=lambda cls: cls.__module__ != module)
    if known := _found.get(name):
        return known
    target: Any = sys.modules.get(module)
    for part in qualname.split("."):
        target = getattr(target, "__dict__", {}).get(part)
    found = target if isinstance(target, type) else _search(module, qualname)
    if found is None and "[" in qualname:  # A generic model that nothing has parametrised yet.
        return find_class(f"{module}:{qualname.partition('[')[0]}", declared)
    if found is not None:
        _found[name] = found
    return found


def class_with_fields(cls: Any, stored: Set[str]) -> Any:
    """The model or dataclass to rebuild from these stored fields: `cls`, or another class with its name.

    A factory such as Pydantic's `create_model` makes many classes with one name. Raises `TypeError` if data
    would be lost and the result would be incomplete, as when a required field has been renamed.
    """
    names, required = _fields_of(cls)
    is_dropped = not stored <= names and getattr(cls, "model_config", {}).get("extra") != "allow"
    if not is_dropped and required <= stored:
        return cls
    for other in type.__subclasses__(cls.__base__):
        is_namesake = (other.__module__, other.__qualname__) == (cls.__module__, cls.__qualname__)
        if is_namesake and _fields_of(other)[0] == stored:
            return other
    if is_dropped and not (required <= stored and names & stored):
        raise TypeError(f"it has no field {min(stored - names)!r} now")
    return cls


def _fields_of(cls: Any) -> tuple[set[str], set[str]]:
    """The names of all the fields, and of those without a default."""
    if dataclasses.is_dataclass(cls):
        is_required = {
            each.name: each.default is dataclasses.MISSING and each.default_factory is dataclasses.MISSING
            for each in dataclasses.fields(cls)
        }
    else:
        is_required = {name: each.is_required() for name, each in getattr(cls, "model_fields", {}).items()}
    return set(is_required), {name for name in is_required if is_required[name]}


def _classes_in(annotation: Any) -> Iterator[type]:
    if isinstance(annotation, type):
        yield annotation
    for argument in get_args(annotation):
        yield from _classes_in(argument)


_missing: dict[tuple[str, str], int] = {}


def _search(module: str, qualname: str) -> type | None:
    """Look through all classes for one with this name in its module, else for the user's only namesake."""
    # Walking every class takes milliseconds, so a miss is remembered until another module is imported.
    if _missing.get((module, qualname)) == len(sys.modules) and "<locals>" not in qualname:
        return None
    seen: dict[int, type] = {}
    stack: list[type] = [object]
    while stack:
        subclasses: list[type] = type.__subclasses__(stack.pop())
        for cls in subclasses:
            if id(cls) not in seen:
                seen[id(cls)] = cls
                stack.append(cls)
    namesakes = [cls for cls in seen.values() if cls.__qualname__ == qualname]
    at_home = [cls for cls in namesakes if cls.__module__ == module]
    if at_home:
        return at_home[0]
    # A script's classes live in __main__ when it is run, and under its own name when a worker loads it.
    moved = [cls for cls in namesakes if not is_library(cls.__module__)]
    if len(moved) == 1 and not is_library(module):
        return moved[0]
    _missing[module, qualname] = len(sys.modules)
    return None


def is_library(module: str) -> bool:
    """Whether the module belongs to the standard library or an installed package, and not to the user."""
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package in sys.stdlib_module_names or "site-packages" in path or "dist-packages" in path
