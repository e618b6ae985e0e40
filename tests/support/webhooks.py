"""Signs deliveries to a trigger."""

import base64
import hmac
import time

RAW_KEY = b"twenty-four bytes of key"
SECRET = f"whsec_{base64.b64encode(RAW_KEY).decode()}"


def signed(body, event="event-1", age=0, key=RAW_KEY):
    """The headers of Standard Webhooks."""
    moment = str(int(time.time() - age))
    digest = hmac.digest(key, f"{event}.{moment}.".encode() + body, "sha256")
    signature = f"v1,b2xk v1,{base64.b64encode(digest).decode()}"  # A sender that rotates keys sends both.
    return {"webhook-id": event, "webhook-timestamp": moment, "webhook-signature": signature}


def as_github(body):
    return {"X-Hub-Signature-256": f"sha256={hmac.digest(SECRET.encode(), body, 'sha256').hex()}"}
