"""`papayya.configure`, which sets the Temporal client and the database in code."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from temporalio import client as temporal_client
from temporalio import converter, worker, workflow

from papayya import _runtime
from papayya._settings import located
from papayya.errors import UserError

_INTERCEPTORS = (temporal_client.Interceptor, worker.Interceptor)
_PLUGINS = (temporal_client.Plugin, worker.Plugin)


def configure(
    *,
    client: temporal_client.Client | None = None,
    data_converter: converter.DataConverter | None = None,
    interceptors: Sequence[temporal_client.Interceptor | worker.Interceptor] | None = None,
    plugins: Sequence[temporal_client.Plugin | worker.Plugin] | None = None,
    database_url: str | None = None,
) -> None:
    """Set the Temporal client and the database that this process uses for everything.

    Call it where your agents are defined, before any item runs. Commands that load no app import the module
    that `PAPAYYA_CONFIG` names. An argument that you leave out keeps its earlier value.

    Args:
        client: A connected Temporal client. papayya uses its connection, namespace, data converter,
            interceptors and plugins, in place of the `TEMPORAL_*` variables.
        data_converter: A Temporal data converter, usually for its `payload_codec`. It replaces the client's.
        interceptors: Temporal's client or worker interceptors. They are added to the client's.
        plugins: Temporal's client or worker plugins. They are added to the client's.
        database_url: The ledger's address, in place of `PAPAYYA_DATABASE_URL`.

    Raises:
        UserError: An argument has the wrong type, or this process has already connected with other values.

    Example:
        ```python
        papayya.configure(data_converter=DataConverter(payload_codec=Encryption()))
        ```
    """
    if workflow.unsafe.in_sandbox():  # The sandbox imports a workflow's module again for every workflow.
        return
    _check("client", client, temporal_client.Client, "a connected client, from `await Client.connect(...)`")
    _check("data_converter", data_converter, converter.DataConverter, "`DataConverter(payload_codec=...)`")
    _check("database_url", database_url, str, "an address such as postgresql://user:password@host/database")
    if database_url is not None and not database_url.strip():
        raise UserError("configure's database_url is empty. Give an address, or leave the argument out.")
    given: dict[str, Any] = {
        "client": client,
        "data_converter": data_converter,
        "interceptors": _checked_list("interceptors", interceptors, _INTERCEPTORS),
        "plugins": _checked_list("plugins", plugins, _PLUGINS),
    }
    runtime = _runtime.current()
    setup = dataclasses.replace(runtime.temporal, **{k: v for k, v in given.items() if v is not None})
    url = located(database_url) if database_url else runtime.database_url
    if runtime.is_connected and (setup, url) != (runtime.temporal, runtime.database_url):
        raise UserError(
            "papayya has already connected in this process, so configure cannot change its settings. Call it "
            "before the first item and before the client is used. In a notebook, restart the kernel."
        )
    runtime.temporal, runtime.database_url = setup, url


def _check(name: str, value: object, kinds: type | tuple[type, ...], wanted: str) -> None:
    if value is not None and not isinstance(value, kinds):
        given = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        raise UserError(f"configure's {name} takes {wanted}, not {given}.")


def _checked_list(
    name: str, values: Sequence[object] | None, kinds: tuple[type, ...]
) -> tuple[object, ...] | None:
    wanted = f"a list of instances of Temporal's {name}"
    _check(name, values, (list, tuple), wanted)
    for value in values or ():
        _check(name, value, kinds, wanted)
    return None if values is None else tuple(values)
