"""Checks a delivery's signature, and submits one item for its event."""

import base64
import hashlib
import hmac
import json
import os
import time
from collections.abc import Mapping

from papayya._ledger.rows import item_rows
from papayya._redaction import credentials
from papayya._serialization import digests, previews
from papayya._util.options import whole_number
from papayya._util.threads import result_of
from papayya.client.submission import new_item
from papayya.durable.agent_spec import AgentSpec, Trigger
from papayya.durable.types import DurableRunConfig
from papayya.errors import EncodingError, InputError, PapayyaAPIError, SetupError
from papayya.worker.connections import Connections

TOLERANCE_SECONDS = 300


class TriggerReceiver:
    def __init__(self, trigger: Trigger, agent: AgentSpec) -> None:
        self._name, self.agent = trigger.name, agent
        if not (secret := os.environ.get(trigger.secret_env, "").strip()):
            raise SetupError(f"The trigger {trigger.name} needs its secret. Set {trigger.secret_env}.")
        credentials.hide(secret)
        self._secret = self._key = secret.encode(errors="surrogateescape")
        if secret.startswith("whsec_"):
            try:
                self._key = base64.b64decode(secret.removeprefix("whsec_") + "==")
            except ValueError:
                self._key = b""
            if not self._key:
                raise SetupError(
                    f"{trigger.secret_env} starts with whsec_, so base64 must follow. Copy it again."
                )

    async def receive(
        self, project: Connections, headers: Mapping[str, str], body: bytes
    ) -> tuple[str, bool]:
        """The item's id, and whether it is new. This runs on the project's loop."""
        event = self._event_signed(headers, body)
        ledger = await project.ledger()
        try:
            input = json.loads(body) if body.strip() else None
            if "webhook-signature" not in headers and not isinstance(input, dict):
                raise ValueError("it must be an object")
            self.agent.arguments(input, "input")
            id = digests.id_for(ledger.id, "trigger", self._name, event)
            config = DurableRunConfig(
                self.agent.name, id, {"trigger": self._name}, item_id=credentials.shorten(event, 60)
            )
            row, text, tree = new_item(config, input, project.settings.task_queue)
        except (InputError, EncodingError) as error:
            raise PapayyaAPIError(422, str(error)) from None
        except (ValueError, RecursionError) as error:
            raise PapayyaAPIError(422, f"The body is not the JSON of an event ({error}).") from None
        workflows = await project.workflows()
        # If Temporal then fails, the item stays stored: the next delivery, or a worker's sweep, starts it.
        if is_new := await result_of(ledger.write(item_rows.create, row, text)):
            await workflows.ensure_workflow(row, previews.preview(tree, "input"))
        else:
            await workflows.restart_workflow(id)
        return id, is_new

    def _event_signed(self, headers: Mapping[str, str], body: bytes) -> str:
        """What tells the event from others. It is covered by the signature, so no replay can pose as new."""
        if signatures := headers.get("webhook-signature"):
            id, moment = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
            signed = hmac.digest(self._key, f"{id}.{moment}.".encode("latin-1") + body, "sha256")
            if id.strip() and _is_among(f"v1,{base64.b64encode(signed).decode()}", signatures.split()):
                if abs(time.time() - (whole_number(moment) or 0)) <= TOLERANCE_SECONDS:
                    return id
                raise PapayyaAPIError(
                    401, f"webhook-timestamp must be within {TOLERANCE_SECONDS} seconds of now."
                )
        elif _is_among(
            f"sha256={hmac.digest(self._secret, body, 'sha256').hex()}",
            [headers.get("x-hub-signature-256", "")],
        ):
            return hashlib.sha256(body).hexdigest()[:32]
        raise PapayyaAPIError(
            401,
            "The signature is missing or wrong. Sign as Standard Webhooks do, or with X-Hub-Signature-256.",
        )


def _is_among(expected: str, given: list[str]) -> bool:
    return any(hmac.compare_digest(expected.encode(), each.encode("latin-1")) for each in given)
