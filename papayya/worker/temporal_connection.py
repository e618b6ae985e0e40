"""Connects to Temporal, and prepares its namespace."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from temporalio.api.enums.v1 import IndexedValueType
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.common import MetricMeter
from temporalio.runtime import LogForwardingConfig, LoggingConfig, PrometheusConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError, RPCStatusCode

from papayya import _runtime
from papayya._control.workflow_client import RPC_TIMEOUT, WorkerExtensions, ignoring_status
from papayya._redaction import credentials
from papayya._runtime import TemporalSetup
from papayya._settings import Settings
from papayya._util.log import logger
from papayya.errors import SetupError
from papayya.workflows.messages import SEARCH_ATTRIBUTES

if TYPE_CHECKING:
    from temporalio.client import Client


PLUGIN_NAME = "papayya"
"""The name of `WorkerPlugin`, which papayya's own workers must not inherit from a client."""

_CONNECT_SECONDS = 8
_EMBEDDED_SECONDS = 30
_REGISTER_SECONDS = 15


def temporal_options(settings: Settings) -> dict[str, Any]:
    """Read Temporal's own variables and profiles. Without a `target_host`, the embedded server is used."""
    if not (settings.temporal_env or _may_have_profiles()):
        return {}
    from temporalio.envconfig import ClientConfig  # It imports the client.

    try:
        options = dict(ClientConfig.load_client_connect_config(override_env_vars=dict(settings.temporal_env)))
    except (RuntimeError, ValueError) as error:
        message = f"Temporal's settings are invalid ({error}). Check the TEMPORAL_* variables."
        raise SetupError(message) from None
    credentials.hide(str(options.get("api_key") or ""), lasting=True)
    return options


def _may_have_profiles() -> bool:
    with contextlib.suppress(OSError, RuntimeError):
        folders = (Path(os.environ.get("XDG_CONFIG_HOME", "")), Path.home() / ".config")
        return sys.platform != "linux" or any((folder / "temporalio").exists() for folder in folders)
    return True


def refuse_if_forked() -> None:
    """Raise `SetupError` in a process that was forked after its parent had connected.

    Temporal's native core keeps a table of its sleeping threads, which a fork leaves dangling. A child
    that starts a runtime of its own then sometimes crashes or hangs.
    """
    if _temporal_runtime.cache_info().currsize and _temporal_runtime()[0] != os.getpid():
        raise SetupError(
            "This process was forked after papayya had connected to Temporal, whose SDK does not survive "
            'a fork. Use multiprocessing.get_context("spawn"), or fork before the first item.'
        )


@functools.cache
def _temporal_runtime() -> tuple[int, Runtime]:
    """The id of the process that created Temporal's runtime, and the runtime."""
    address = _runtime.current().metrics_address
    metrics = PrometheusConfig(address, counters_total_suffix=True, unit_suffix=True) if address else None
    telemetry = TelemetryConfig(logging=_core_logging(), metrics=metrics)
    try:
        return os.getpid(), Runtime(telemetry=telemetry, worker_heartbeat_interval=None)
    except (ValueError, RuntimeError) as error:
        raise SetupError(
            f"Cannot serve metrics at {address!r} ({error}). Give a free address, such as 127.0.0.1:9464."
        ) from None


def _core_logging() -> LoggingConfig:
    """Send the warnings of the SDK's native core to the logger `temporalio.core`.

    Three are left out:

    - A step may outlive its workflow run, which continues as new or is cancelled while the step carries on.
      The result is in the ledger, so it does not matter that Temporal no longer wants it.
    - A workflow task that runs steps as local activities is meant to last for seconds.
    - A workflow's first task may arrive just as a caller leaves the workflows to a worker. It times out, and
      the worker then runs it.
    """
    log = logging.getLogger("temporalio.core")
    routine = ("Activity not found on completion", "[TMPRL1104]", "Eager workflow task rejected by worker")
    log.addFilter(lambda record: not record.getMessage().startswith(routine))
    forwarding = LogForwardingConfig(log, append_target_to_name=False, prepend_target_on_message=False)
    return LoggingConfig(LoggingConfig.default.filter, forwarding)


def meter(setup: TemporalSetup) -> MetricMeter:
    """papayya's counters go where a ready client's metrics go, unless a command has an address for them."""
    own = _temporal_runtime()[1]
    if setup.client is None or _runtime.current().metrics_address:
        return own.metric_meter
    return (setup.client.service_client.config.runtime or Runtime.default()).metric_meter


async def connect(
    options: dict[str, Any], setup: TemporalSetup, *, embedded: bool
) -> tuple[Client, WorkerExtensions]:
    """Connect, and check that the namespace exists. The embedded server gets time to finish starting.

    Without `options`, the connection is that of the ready client in `setup`.
    """
    deadline = time.monotonic() + (_EMBEDDED_SECONDS if embedded else 0)
    address, namespace = destination(options, setup)
    while True:
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                client = await _connected(options, setup)
                await client.workflow_service.describe_namespace(
                    DescribeNamespaceRequest(namespace=namespace)
                )
            break
        except (RuntimeError, ValueError, RPCError, TimeoutError) as error:
            if time.monotonic() < deadline:
                await asyncio.sleep(0.05)
            elif isinstance(error, RPCError) and error.status == RPCStatusCode.NOT_FOUND:
                raise SetupError(
                    f"Temporal at {address} has no namespace {namespace!r}. "
                    "Create it, or correct TEMPORAL_NAMESPACE."
                ) from None
            else:
                raise unreachable(address, error) from None
    return _extended(client, setup)


def destination(options: dict[str, Any], setup: TemporalSetup) -> tuple[str, str]:
    """The server's address, and the namespace."""
    if options:
        return str(options["target_host"]), str(options.get("namespace", "default"))
    return setup.client.service_client.config.target_host, setup.client.namespace


async def _connected(options: dict[str, Any], setup: TemporalSetup) -> Client:
    """A connected client, to which the plugins in `setup` have been applied."""
    # It is slow to import, and a command that only reads the ledger never needs it.
    from temporalio import client

    ready = setup.client.config() if setup.client else {}
    parts: dict[str, Any] = {
        "interceptors": _of(client.Interceptor, ready.get("interceptors", ()), setup.interceptors),
        "plugins": _of(client.Plugin, ready.get("plugins", ()), setup.plugins),
    }
    if converter := setup.data_converter or ready.get("data_converter"):
        parts["data_converter"] = converter
    if not options:
        return client.Client(**{**ready, **parts})
    return await client.Client.connect(**options, **parts, runtime=_temporal_runtime()[1])


def _extended(connected: Client, setup: TemporalSetup) -> tuple[Client, WorkerExtensions]:
    """Adapt the client's converter, which a plugin may have replaced, and find what its workers need."""
    from temporalio.client import Client

    from papayya.workflows.data_converter import adapted

    config, plugins = connected.config(active_config=True), connected.config()["plugins"]
    config["data_converter"], config["plugins"] = adapted(config["data_converter"]), []
    # A caller asks whether a closed workflow has applied a report, which this condition would refuse.
    config["default_workflow_query_reject_condition"] = None
    if not (plugins or setup.plugins or setup.interceptors):
        return Client(**config), WorkerExtensions()
    from temporalio import worker

    # A worker takes its client's interceptors by itself.
    interceptors = [
        each for each in _of(worker.Interceptor, setup.interceptors) if each not in config["interceptors"]
    ]
    others = [each for each in _of(worker.Plugin, plugins, setup.plugins) if each.name() != PLUGIN_NAME]
    return Client(**config), WorkerExtensions(interceptors, others)


def _of(kind: type[Any], *groups: Iterable[object]) -> list[Any]:
    """The members of these groups that are of this kind, each once."""
    return list({id(each): each for group in groups for each in group if isinstance(each, kind)}.values())


def unreachable(address: str, error: Exception) -> SetupError:
    text = str(error)
    cause = next((known for known in ("Connection refused", "dns error") if known in text), None)
    return SetupError(
        f"Cannot reach Temporal at {address} ({cause or credentials.shorten(text, 200) or 'no answer'}). "
        "Start it or correct TEMPORAL_ADDRESS; with that unset, the embedded server is used."
    )


async def register_search_attributes(client: Client) -> bool:
    """Add papayya's search attributes if they are missing. Returns whether the namespace now has them."""
    if await _has_search_attributes(client):
        return True
    problem: object = "they did not appear"
    try:
        for key in SEARCH_ATTRIBUTES:
            attributes = {key.name: IndexedValueType.INDEXED_VALUE_TYPE_KEYWORD}
            request = AddSearchAttributesRequest(namespace=client.namespace, search_attributes=attributes)
            with ignoring_status(RPCStatusCode.ALREADY_EXISTS):
                await client.operator_service.add_search_attributes(request, retry=True, timeout=RPC_TIMEOUT)
        deadline = time.monotonic() + _REGISTER_SECONDS
        while time.monotonic() < deadline:
            if await _has_search_attributes(client):
                return True
            await asyncio.sleep(0.1)
    except RPCError as error:
        problem = error
    names = ", ".join(key.name for key in SEARCH_ATTRIBUTES)
    logger.warning(
        "Could not register search attributes (%s). Items run, but cannot be filtered by them in Temporal. "
        "To have that, create these as Keyword attributes: %s.",
        problem,
        names,
    )
    return False


async def _has_search_attributes(client: Client) -> bool:
    # A query needs no operator's rights, and passes only once the attributes can be used.
    query = " AND ".join(["WorkflowId = ' '", *(f"{key.name} = ' '" for key in SEARCH_ATTRIBUTES)])
    try:
        await client.count_workflows(query, rpc_timeout=RPC_TIMEOUT)
    except RPCError:
        return False
    return True
