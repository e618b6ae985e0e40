"""Checks a delivery's signature, and submits one item for its event."""

import hashlib
import hmac
import json
import re
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote_plus

from papayya._redaction import credentials
from papayya._settings import Settings
from papayya._util.message_key import is_message_key
from papayya._util.options import whole_number
from papayya._webhooks import read_secret, signature
from papayya.client.served_runs import ServedRuns
from papayya.client.submission import new_item
from papayya.durable.agent_spec import AgentSpec, Trigger
from papayya.durable.types import DurableRunConfig
from papayya.errors import EncodingError, InputError, PapayyaAPIError

_TOLERANCE_SECONDS = 300
"""How far a delivery's timestamp may be from this machine's clock."""
_STALE = f"webhook-timestamp must be within {_TOLERANCE_SECONDS} seconds of now."
_UNSIGNED = "The signature is missing or wrong. Sign as Standard Webhooks do, or with X-Hub-Signature-256."


class TriggerReceiver:
    """Receives the deliveries to one trigger. Constructing it reads the secret from the environment."""

    def __init__(self, trigger: Trigger, agent: AgentSpec) -> None:
        self._name, self.agent = trigger.name, agent
        self._github_key, self._standard_key = read_secret(trigger.secret_env, f"The trigger {trigger.name}")

    async def receive(self, headers: Mapping[str, str], body: bytes) -> tuple[str, bool] | None:
        """Submit an item for the event, unless it has one. Returns the item's id, and whether it is new.

        Returns `None` for the ping with which GitHub tries a new webhook.
        """
        event, settings = self._verified_event_id(headers, body), Settings.load()
        runs = ServedRuns(settings)
        id = await runs.id_for("trigger", self._name, event)
        try:
            is_github = not headers.get("webhook-signature")
            input, event_type = _read_github(headers, body) if is_github else _read_standard(body)
            if is_github and event_type == "ping":
                return None
            if is_github and event_type and self.agent.agent_class and not _has_message(input):
                input = {"event_type": event_type, **input}  # The model reads only this JSON.
            self.agent.arguments(input, "input")  # This raises if the input does not fit the agent.
            item_id = credentials.shorten(event, 60)
            metadata = {"trigger": self._name, "event_type": event_type}
            config = DurableRunConfig(self.agent.name, id, metadata, item_id=item_id)
            item = new_item(config, input, settings.task_queue)
        except (InputError, EncodingError) as error:
            raise PapayyaAPIError(422, str(error)) from None
        except (ValueError, RecursionError) as error:
            raise PapayyaAPIError(422, f"The body is not the JSON of an event ({error}).") from None
        return id, await runs.submit_once(*item)

    def _verified_event_id(self, headers: Mapping[str, str], body: bytes) -> str:
        """Check the signature, and return an id for the event.

        The signature covers the id, so a delivery that is sent again cannot pose as a new event.
        """
        if signatures := headers.get("webhook-signature"):
            id, moment = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
            if id.strip() and _is_among(signature(self._standard_key, id, moment, body), signatures.split()):
                if abs(time.time() - (whole_number(moment) or 0)) > _TOLERANCE_SECONDS:
                    raise PapayyaAPIError(401, _STALE)
                return id
        else:
            digest = hmac.digest(self._github_key, body, "sha256")
            if _is_among(f"sha256={digest.hex()}", [headers.get("x-hub-signature-256", "")]):
                return hashlib.sha256(body).hexdigest()[:32]
        raise PapayyaAPIError(401, _UNSIGNED)


def _read_standard(body: bytes) -> tuple[Any, str | None]:
    """The input and the type of an event in the format of Standard Webhooks."""
    input = json.loads(body) if body.strip() else None
    event_type = input.get("type") if isinstance(input, dict) else None
    return input, event_type if isinstance(event_type, str) else None


def _read_github(headers: Mapping[str, str], body: bytes) -> tuple[Any, str | None]:
    """The input and the type of an event from GitHub, which sends either JSON or a form that holds it."""
    input = json.loads(unquote_plus(body.decode()[8:]) if body.startswith(b"payload=") else body)
    if not isinstance(input, dict):
        raise ValueError("it must be an object")
    # The signature does not cover the header. So a ping is also known by its body, and only a plain word
    # is passed on.
    if {"zen", "hook_id"} <= input.keys():
        return input, "ping"
    event_type = headers.get("x-github-event", "")
    return input, event_type if re.fullmatch(r"[\w.-]{1,64}", event_type, re.ASCII) else None


def _has_message(input: dict[str, Any]) -> bool:
    """Whether an `Agent` takes its message from one key of the input. The other keys are then its context."""
    return any(map(is_message_key, input))


def _is_among(expected: str, given: list[str]) -> bool:
    return any(hmac.compare_digest(expected.encode(), each.encode("latin-1")) for each in given)
