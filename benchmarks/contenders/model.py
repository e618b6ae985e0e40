"""A chat-completions server that takes little CPU from the contenders. Usage: model.py PORT

Offered a tool, it calls it twice and then answers, at once. Otherwise it answers a message such as
"3 seconds, row 7" after that many seconds.
"""

import asyncio
import contextlib
import json
import random
import re
import sys


async def reply_to(request: dict) -> dict:
    fetched = sum(message["role"] == "tool" for message in request["messages"])
    message, reason = {"content": f"Fetched {fetched}."}, "stop"
    if "tools" not in request:
        await asyncio.sleep(sum(int(message["content"].split()[0]) for message in request["messages"]))
    elif fetched < 2:
        function = {"name": "fetch", "arguments": '{"size": 16}'}
        call = {"id": f"call_{fetched}", "type": "function", "function": function}
        message, reason = {"content": None, "tool_calls": [call]}, "tool_calls"
    choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", **message}}
    tokens = random.randrange(10, 10_000) if "tools" in request else 12
    usage = {"prompt_tokens": tokens, "completion_tokens": 5, "total_tokens": tokens + 5}
    about = {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": request["model"]}
    return {**about, "choices": [choice], "usage": usage}


async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with contextlib.closing(writer), contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = int(re.search(rb"content-length: *(\d+)", head.lower())[1])
            body = json.dumps(await reply_to(json.loads(await reader.readexactly(length))))
            headers = f"Content-Type: application/json\r\nContent-Length: {len(body)}"
            writer.write(f"HTTP/1.1 200 OK\r\n{headers}\r\n\r\n{body}".encode())


async def main() -> None:
    await (await asyncio.start_server(converse, "127.0.0.1", int(sys.argv[1]), backlog=1000)).serve_forever()


asyncio.run(main())
