"""A chat page for the agent in refunds.py. Reload it, or restart the worker, while an answer is coming.

    papayya worker examples/refunds.py &
    python examples/chat.py            # then open http://127.0.0.1:8000

It needs the `serve` extra. It has no sign-in, so it answers only on this machine. A real site would check
its user in its own back end, and pass the requests on to `papayya serve` with the key.
"""

import os
from pathlib import Path

import uvicorn
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse
from refunds import Support

from papayya.serve import create_app

app = create_app([Support], api_key=None)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])


@app.get("/", include_in_schema=False)
def page() -> FileResponse:
    return FileResponse(Path(__file__).with_suffix(".html"))


if __name__ == "__main__":
    # An open stream would otherwise keep the server from stopping. The page connects again by itself.
    uvicorn.run(app, port=int(os.environ.get("PORT", "8000")), timeout_graceful_shutdown=1)
