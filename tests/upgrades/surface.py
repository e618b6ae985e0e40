"""Lists what programs may rely on: names, signatures, commands and routes.

`make api` writes docs/api.md from it.
"""

import dataclasses
import enum
import importlib
import inspect
import itertools
import re
import typing
from pathlib import Path

import pydantic
import typer

import papayya
from papayya.cli.registry import app_for
from papayya.serve import create_app

PAGE = Path(__file__).parents[2] / "docs" / "api.md"
MODULES = [
    "papayya",
    "papayya.durable",
    "papayya.durable.types",
    "papayya.agents",
    "papayya.models",
    "papayya.context",
    "papayya.compact",
    "papayya.memory",
    "papayya.db",
    "papayya.project",
    "papayya.tracing",
    "papayya.evals",
    "papayya.serve",
    "papayya.dashboard",
    "papayya.testing",
]
RESOURCES = ("items", "runs", "schedules", "triage", "agents")


def exports():
    """Each public name in full, with its value."""
    for module in map(importlib.import_module, MODULES):
        for name in sorted([*module.__all__, *(["iter", "map"] if module is papayya else [])]):
            yield f"{module.__name__}.{name}", getattr(module, name)
    yield from ((f"papayya.Papayya().{name}", type(getattr(papayya.Papayya(), name))) for name in RESOURCES)


def members(cls):
    """Those that papayya defines, in it or in a base."""
    own = [base for base in reversed(cls.__mro__) if base.__module__.startswith("papayya")]
    names = dict.fromkeys(name for base in own for name in [*inspect.get_annotations(base), *vars(base)])
    hidden = ("_", "twin", *(["model_"] if issubclass(cls, pydantic.BaseModel) else []))
    return {name: inspect.getattr_static(cls, name, None) for name in names if not name.startswith(hidden)}


def function_in(member):
    member = getattr(member, "__func__", member)
    return member if inspect.isfunction(member) else None


def parameters(value):
    """As Python would write them, without annotations. `**options` of a `TypedDict` are spelled out."""
    is_plain = inspect.isclass(value) and (
        issubclass(value, enum.Enum) or getattr(value, "_is_protocol", False)
    )
    is_own = getattr(value, "__module__", "").startswith("papayya") and not inspect.ismodule(value)
    if is_plain or not (is_own and callable(value)):
        return None
    try:
        given = inspect.signature(value).parameters.values()
    except ValueError:
        return None
    listed = []
    for each in (
        each for each in given if each.name not in ("self", "cls") and not each.name.startswith("_")
    ):
        if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) and not any(n.startswith("*") for n in listed):
            listed.append("*")
        if typing.get_origin(each.annotation) is typing.Unpack:
            listed += [f"{name}=..." for name in each.annotation.__args__[0].__annotations__]
        elif each.default is each.empty:
            listed.append({each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}.get(each.kind, "") + each.name)
        else:
            listed.append(f"{each.name}={'...' if '<' in repr(each.default) else repr(each.default)}")
    return [each for each, after in itertools.pairwise([*listed, ""]) if each != "*" or after[:2] != "**"]


def _commands(command, path):
    options = [each for each in command.params if each.param_type_name == "option"]
    arguments = [each.name + "=None" * (not each.required) for each in command.params if each not in options]
    yield (
        path,
        [*arguments, "*", *(flag + "=None" * (not each.required) for each in options for flag in each.opts)],
    )
    for name, inner in getattr(command, "commands", {}).items():
        yield from _commands(inner, f"{path} {name}")


def surface():
    """Each name, with its parameters if it takes any."""
    found = {}
    for name, value in exports():
        found[name] = parameters(value)
        if inspect.isclass(value):
            found |= {
                f"{name}.{attribute}": parameters(function_in(member))
                for attribute, member in members(value).items()
            }
    found |= _commands(typer.main.get_command(app_for("")), "$ papayya")
    document = create_app([], api_key="a key for the document").openapi()
    found |= {f"{method.upper()} {path}": None for path, item in document["paths"].items() for method in item}
    for name, schema in document["components"]["schemas"].items():
        found |= {f"JSON {name}.{field}": None for field in schema.get("properties", ())}
    return found


def _line(name, value):
    listed = parameters(value)
    call = "" if listed is None else f"({', '.join(listed)})"
    doc = (
        value.__doc__ if listed is not None or inspect.isclass(value) or isinstance(value, property) else None
    )
    is_generated = dataclasses.is_dataclass(value) and (doc or "").startswith(f"{value.__name__}(")
    summary = "" if is_generated or not doc else " ".join(inspect.cleandoc(doc).split("\n\n")[0].split())
    return f"`{'async ' * inspect.iscoroutinefunction(value)}{name}{call}`{': ' * bool(summary)}{summary}"


def page():
    lines = [
        "# API reference\n",
        "Every public name, as `make api` lists them. The other pages say how they behave.\n"
        "These, the [commands](cli.md), the [routes](server.md) and the signals last through later releases.",
    ]
    seen, section = set(), None
    for full, value in exports():
        module, _, name = full.rpartition(".")
        if module != section:
            section = module
            lines.append(f"\n## {module}\n")
            again = [
                n.rpartition(".")[2] for n, v in exports() if n.rpartition(".")[0] == module and id(v) in seen
            ]
            lines += [f"As above: {', '.join(f'`{each}`' for each in again)}.\n"] if again else []
            earlier = set(seen)
        if id(value) in earlier or inspect.ismodule(value):
            continue
        is_alias = id(value) in seen or (
            inspect.isclass(value) and value.__name__ != name and "()" not in module
        )
        if is_alias and hasattr(importlib.import_module(module), value.__name__) and value.__name__ != name:
            lines.append(f"- `{name}`: Another name for `{value.__name__}`.")
            continue
        seen.add(id(value))
        lines.append(f"- `{name}`" if "()" in module else f"- {_line(name, value)}")
        if hasattr(value, "aio") and not inspect.isclass(value):
            lines.append("  - `async aio(...)`: The same, to await.")
        if inspect.isclass(value):
            found, given = members(value), {each.partition("=")[0] for each in parameters(value) or ()}
            if plain := [
                each for each, member in found.items() if not function_in(member) and each not in given
            ]:
                lines.append(f"  - {', '.join(f'`{each}`' for each in plain)}")
            lines += [
                f"  - {_line(each, fn)}" for each, member in found.items() if (fn := function_in(member))
            ]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
