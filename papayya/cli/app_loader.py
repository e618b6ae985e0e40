"""Loads the agents of an APP: a Python file or module, with `:name` to pick one."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from papayya.durable._records.failures import describe
from papayya.durable.agent_spec import AgentSpec, spec_of
from papayya.errors import InputError

if TYPE_CHECKING:
    from papayya.agents import Agent


def is_app(name: str) -> bool:
    """Whether this names code to load, rather than just an agent."""
    module = Path(*name.partition(":")[0].split("."))
    is_module = Path(f"{module}.py").is_file() or (module / "__init__.py").is_file()
    return name.endswith(".py") or ":" in name or is_module


def load_configuration(target: str) -> None:
    """Import the file or module that `PAPAYYA_CONFIG` names, so that it can call `papayya.configure`."""
    try:
        import_target(target, "calls papayya.configure")
    except InputError as error:
        raise InputError(f"PAPAYYA_CONFIG cannot be loaded. {error}") from error


def load_agents(app: str) -> list[AgentSpec]:
    target, _, name = app.rpartition(":")
    if not target or Path(app).is_file() or name.endswith(".py"):
        target, name = app, ""
    module = import_target(target)
    found = {attribute: spec for attribute, value in vars(module).items() if (spec := _spec_of(value))}
    agents = list(dict.fromkeys(found.values()))
    if not agents:
        raise InputError(
            f"{target} has no agent. Put @papayya.agent above a top-level function, "
            "or define a subclass of papayya.Agent that has a name and needs no arguments."
        )
    if not name:
        return agents
    if chosen := next((spec for spec in agents if spec.name == name), found.get(name)):
        return [chosen]
    raise InputError(f"{target} has no agent {name!r}. Use one of: {_names(agents)}.")


def load_agent(app: str) -> AgentSpec:
    """Load the APP's only agent, or its only one that is not a subagent of another."""
    agents = load_agents(app)
    subagents = {name for spec in agents for name in spec.subagents}
    agents = [spec for spec in agents if spec.name not in subagents] or agents
    if len(agents) > 1:
        raise InputError(
            f"{app} has several agents: {_names(agents)}. Choose one, as in {app}:{agents[0].name}."
        )
    return agents[0]


def build_agent(app: str, command: str) -> "Agent":
    if (spec := load_agent(app)).agent_class is None:
        raise InputError(
            f"{spec.name} is a function, and {command} needs an Agent class. Use `papayya run` for it."
        )
    agent: Agent = spec.agent_class()
    return agent


def load_all(apps: list[str]) -> list[AgentSpec]:
    agents: dict[str, AgentSpec] = {}
    for spec in (spec for app in apps for spec in load_agents(app)):
        if agents.setdefault(spec.name, spec) is not spec:
            raise InputError(f"Two agents are called {spec.name!r}. Give one another name.")
    return list(agents.values())


def _spec_of(value: object) -> AgentSpec | None:
    """Return the agent that a module's global declares. Instances and mere base classes declare none."""
    if hasattr(type(value), "_papayya_spec"):
        return None
    if isinstance(value, type) and hasattr(value, "_papayya_hostable") and not value._papayya_hostable():
        return None
    return spec_of(value)


def _names(agents: list[AgentSpec]) -> str:
    return ", ".join(spec.name for spec in agents)


def import_target(target: str, purpose: str = "defines the agent") -> ModuleType:
    is_file = target.endswith(".py") or "/" in target
    if is_file and not Path(target).is_file():
        raise InputError(f"There is no file {target}. Give the path of the Python file that {purpose}.")
    folder = str(Path(target).absolute().parent if is_file else Path.cwd())
    sys.path[:0] = [path for path in dict.fromkeys([folder, str(Path.cwd())]) if path not in sys.path]
    try:
        return _import_file(Path(target).absolute()) if is_file else importlib.import_module(target)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{target}.".startswith(f"{error.name}."):
            raise InputError(f"There is no module {target!r}. Give a module's name, or a .py file.") from None
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if f.filename.startswith(folder) and "site-packages" not in f.filename]
        where = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
        raise InputError(f"Importing {target} failed{where}: {describe(error)}") from error


def _import_file(path: Path) -> ModuleType:
    """Import the file under its own name, with underscores added if another module has that name."""
    name = path.stem
    while (loaded := sys.modules.get(name)) is not None:
        if getattr(loaded, "__file__", None) == str(path):
            return loaded
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
