"""Signatures by Standard Webhooks, and the settings of the webhook that notifications are sent to."""

import base64
import hmac
import os
from dataclasses import dataclass, field

from papayya._redaction import credentials
from papayya._settings import has_webhook
from papayya._util.options import check_url
from papayya.errors import SetupError

DASHBOARD_PORT = 8765


def read_secret(variable: str, user: str) -> tuple[bytes, bytes]:
    """Read a secret as it is, and as Standard Webhooks use it: they decode one that has their prefix."""
    if not (secret := os.environ.get(variable, "").strip()):
        raise SetupError(f"{user} needs its secret. Set {variable}.")
    credentials.hide(secret, lasting=True)
    key = whole = secret.encode(errors="surrogateescape")
    if secret.startswith("whsec_"):
        try:
            key = base64.b64decode(secret.removeprefix("whsec_") + "==")
        except ValueError:
            key = b""
        if not key:
            raise SetupError(f"{variable} starts with whsec_, so base64 must follow. Copy it again.")
    return whole, key


def signature(key: bytes, id: str, moment: str, body: bytes) -> str:
    digest = hmac.digest(key, f"{id}.{moment}.".encode("latin-1") + body, "sha256")
    return f"v1,{base64.b64encode(digest).decode()}"


@dataclass(frozen=True)
class Webhook:
    url: str = field(repr=False)
    """It may hold a secret, as Slack's does."""
    key: bytes = field(repr=False)
    dashboard_url: str

    @classmethod
    def load(cls) -> "Webhook | None":
        """Read the environment. Returns `None` without a webhook, and raises `SetupError` for a bad one."""
        if not has_webhook():
            return None
        url = os.environ["PAPAYYA_WEBHOOK_URL"]
        dashboard = os.environ.get("PAPAYYA_DASHBOARD_URL") or f"http://127.0.0.1:{DASHBOARD_PORT}"
        check_url("PAPAYYA_WEBHOOK_URL", url, SetupError)
        check_url("PAPAYYA_DASHBOARD_URL", dashboard, SetupError)
        credentials.hide(url, lasting=True)
        return cls(
            url, read_secret("PAPAYYA_WEBHOOK_SECRET", "PAPAYYA_WEBHOOK_URL")[1], dashboard.rstrip("/")
        )
