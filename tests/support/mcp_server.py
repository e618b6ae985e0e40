"""An MCP server for the tests: `python mcp_server.py NAME [PORT]`. It notes its process id in `NAME.pids`."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

name, server = sys.argv[1], MCPServer("test", log_level="ERROR")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def read(key: str) -> str:
    """Read a key."""
    with Path(f"{name}.reads").open("a") as reads:
        print(key, file=reads)
    while Path(f"{name}.hold").exists():
        await asyncio.sleep(0.05)
    return f"{name} has {key}"


@server.tool()
def crash() -> str:
    os._exit(1)


@server.tool(name="files.refuse")
def refuse() -> str:
    raise ToolError("not today")


@server.tool()
def setting(ctx: Context) -> str:
    request = ctx.request_context.request
    return request.headers["x-team"] if request else os.environ["TEAM"]


with Path(f"{name}.pids").open("a") as pids:
    print(os.getpid(), file=pids)
if len(sys.argv) > 2:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
