"""How the billing provider reads, checks and answers each protocol's requests."""

import hashlib
import json
import re

FIRST_WORDS = object()
"""Marks the point in a stream at which the first of the reply has been sent."""


def _text(content):
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content or ())


def _words(text):
    return re.findall(r"\s*\S+\s*", text)


def _refused_schema(format):
    if format.get("strict") and re.search(r'"format": "uri"|"not":|refuse_me', json.dumps(format["schema"])):
        return 400, "Invalid schema for response_format 'output': it has a keyword that is not permitted."
    return None


class Chat:
    name = "chat"

    def read(self, body):
        said = {
            role: [_text(m["content"]) for m in body["messages"] if m["role"] == role]
            for role in ("user", "tool")
        }
        tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        return said["user"], said["tool"], tools, body.get("max_completion_tokens") or body.get("max_tokens")

    def check(self, body):
        if (
            body.get("tools")
            and re.match(r"gpt-(5\.6|6)", body["model"])
            and body.get("reasoning_effort") != "none"
        ):
            return (
                400,
                "Function tools with reasoning_effort are not supported here. Use /v1/responses.",
            )
        if "stream_options" in body and not body.get("stream"):
            return 400, "The 'stream_options' parameter is only allowed when 'stream' is enabled."
        made = [call["id"] for each in body["messages"] for call in each.get("tool_calls") or ()]
        if sorted(made) != sorted(
            each["tool_call_id"] for each in body["messages"] if each["role"] == "tool"
        ):
            return 400, "An assistant message with 'tool_calls' must be followed by tool messages."
        return _refused_schema((body.get("response_format") or {}).get("json_schema", {}))

    def respond(self, body, say, id, tier, tokens_in, written):
        calls = [
            {
                "id": f"call_{id}{n}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(given)},
            }
            for n, (name, given) in enumerate(say.calls)
        ]
        said = (
            {"content": None, "refusal": say.text} if say.stop == "refusal" else {"content": say.text or None}
        )
        reason = "length" if say.stop == "length" else "tool_calls" if calls else "stop"
        message = {"role": "assistant", **said, **({"tool_calls": calls} if calls else {})}
        total = tokens_in + say.tokens + say.extra_reasoning
        return {
            "id": f"chatcmpl-{id}",
            "object": "chat.completion",
            "created": 1,
            "model": body["model"],
            "service_tier": tier,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {"prompt_tokens": tokens_in, "completion_tokens": say.tokens, "total_tokens": total},
        }

    def events(self, body, response):
        [choice], head = response["choices"], {**response, "object": "chat.completion.chunk", "usage": None}
        message = choice["message"]
        deltas = [{"role": "assistant", "content": word} for word in _words(message["content"] or "")]
        deltas += [{"role": "assistant", "refusal": message["refusal"]}] if "refusal" in message else []
        calls = enumerate(message.get("tool_calls", ()))
        deltas += [{"role": "assistant", "tool_calls": [{**call, "index": n}]} for n, call in calls]
        for number, delta in enumerate(deltas):
            yield {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
            if number == 0:
                yield FIRST_WORDS
        yield {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
        if body.get("stream_options", {}).get("include_usage"):
            yield {**head, "choices": [], "usage": response["usage"]}
        yield "[DONE]"


class Responses:
    name = "responses"

    def _input(self, body):
        return (
            [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
        )

    def read(self, body):
        input = self._input(body)
        prompts = [_text(item["content"]) for item in input if item.get("role") == "user"]
        results = [_text(item["output"]) for item in input if item.get("type") == "function_call_output"]
        tools = [tool.get("name", tool["type"]) for tool in body.get("tools", ())]
        return prompts, results, tools, body.get("max_output_tokens")

    def check(self, body):
        input, is_stateless = self._input(body), body.get("store") is False
        if (
            "messages" in body
            or "max_tokens" in body
            or any("function" in tool for tool in body.get("tools", ()))
        ):
            return 400, "Unknown parameter."
        for item, before, after in zip(input, [{}, *input], [*input[1:], {}], strict=False):
            if {part["type"] for part in item.get("content") or () if isinstance(part, dict)} & {
                "text",
                "image_url",
            }:
                return 400, "Invalid value: 'text'. Supported values are: 'input_text', 'input_image'."
            if item.get("type") == "reasoning":
                if is_stateless and not item.get("encrypted_content"):
                    return 404, f"Item with id '{item['id']}' not found. Items are not persisted."
                if item.get("encrypted_content") not in (None, f"sealed:{item['id']}"):
                    return 400, "The encrypted content could not be verified.", "invalid_encrypted_content"
                if is_stateless and not after.get("id"):
                    return 400, "Item of type 'reasoning' was provided without its required following item."
            elif is_stateless and item.get("id") and not before.get("id"):
                return 400, f"Item '{item['id']}' was provided without its required 'reasoning' item."
        ids = {
            kind: sorted(i["call_id"] for i in input if i.get("type") == kind)
            for kind in ("function_call", "function_call_output")
        }
        if ids["function_call"] != ids["function_call_output"]:
            return 400, "No tool output found for function call."
        return _refused_schema((body.get("text") or {}).get("format", {}))

    def respond(self, body, say, id, tier, tokens_in, written):
        done = {"status": "completed"}
        output = [
            {"type": "reasoning", "id": f"rs_{id}", "summary": [], "encrypted_content": f"sealed:rs_{id}"}
        ]
        for n in range(say.searches):
            action = {"type": "search", "query": "news"}
            output.append({"type": "web_search_call", "id": f"ws_{id}{n}", "action": action, **done})
        if say.text:
            part = {"type": "output_text", "text": say.text, "annotations": []}
            part = {"type": "refusal", "refusal": say.text} if say.stop == "refusal" else part
            said = {
                "role": "assistant",
                "content": [part],
                "phase": "commentary" if say.calls else "final_answer",
            }
            output.append({"type": "message", "id": f"msg_{id}", **said, **done})
        for n, (name, given) in enumerate(say.calls):
            call = {"call_id": f"call_{id}{n}", "name": name, "arguments": json.dumps(given)}
            output.append({"type": "function_call", "id": f"fc_{id}{n}", **call, **done})
        usage = {
            "input_tokens": tokens_in,
            "output_tokens": say.tokens,
            "total_tokens": tokens_in + say.tokens,
        }
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": say.tokens // 2}
        is_cut = say.stop == "length"
        return {
            "id": f"resp_{id}",
            "object": "response",
            "created_at": 1,
            "model": body["model"],
            "service_tier": tier,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": output,
            "usage": usage,
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
        }

    def events(self, body, response):
        for number, event in enumerate(self._events(response)):
            yield (
                event
                if event is FIRST_WORDS
                else {**event, "type": f"response.{event['type']}", "sequence_number": number}
            )

    def _events(self, response):
        begun = {**response, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
        yield {"type": "created", "response": begun}
        yield {"type": "in_progress", "response": begun}
        for index, item in enumerate(response["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            blank = {"content": [], "arguments": "", "encrypted_content": "partial"}
            yield {"type": "output_item.added", **at, "item": {k: blank.get(k, v) for k, v in item.items()}}
            for part in item.get("content", ()):
                at["content_index"], name = 0, "text" if "text" in part else "refusal"
                yield {"type": "content_part.added", **at, "part": {**part, name: ""}}
                for number, word in enumerate(_words(part[name])):
                    yield {"type": f"{part['type']}.delta", **at, "delta": word, "logprobs": []}
                    if number == 0:
                        yield FIRST_WORDS
                yield {"type": f"{part['type']}.done", **at, name: part[name], "logprobs": []}
                yield {"type": "content_part.done", **at, "part": part}
            if "arguments" in item:
                yield {"type": "function_call_arguments.delta", **at, "delta": item["arguments"]}
                yield {
                    "type": "function_call_arguments.done",
                    **at,
                    "name": item["name"],
                    "arguments": item["arguments"],
                }
            yield {"type": "output_item.done", **at, "item": item}
        yield {"type": response["status"], "response": response}


class Messages:
    name = "messages"

    def _blocks(self, message):
        content = message["content"]
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def read(self, body):
        blocks = [
            block for each in body["messages"] if each["role"] == "user" for block in self._blocks(each)
        ]
        prompts = [block["text"] for block in blocks if block["type"] == "text"]
        results = [_text(block["content"]) for block in blocks if block["type"] == "tool_result"]
        return prompts, results, [tool["name"] for tool in body.get("tools", ())], body["max_tokens"]

    def _signature(self, body, messages, position):
        """A thinking block is bound to all that comes before its message, and to its place in that."""
        before = [_text(body.get("system")), body.get("tools"), list(map(self._blocks, messages)), position]
        return hashlib.sha1(json.dumps(before, sort_keys=True).encode()).hexdigest()

    def check(self, body):
        for number, message in enumerate(body["messages"] if "-5-5" in body["model"] else ()):
            for position, block in enumerate(self._blocks(message)):
                expected = self._signature(body, body["messages"][:number], position)
                if block["type"] == "thinking" and block["signature"] != expected:
                    return (
                        400,
                        f"messages.{number}.content.{position}: Invalid `signature` in `thinking` block.",
                    )
        return None

    def respond(self, body, say, id, tier, tokens_in, written):
        said = [{"type": "text", "text": say.text}] if say.text else []
        for n, (name, given) in enumerate(say.calls):
            said.append({"type": "tool_use", "id": f"toolu_{id}{n}", "name": name, "input": given})
        content = []
        for block in said:  # It thinks before each part.
            signature = self._signature(body, body["messages"], len(content))
            content += [{"type": "thinking", "thinking": "Hm.", "signature": signature}, block]
        reasons = {
            "length": "max_tokens",
            "refusal": "refusal",
            "stop": "tool_use" if say.calls else "end_turn",
        }
        usage = {"input_tokens": tokens_in - written, "cache_creation_input_tokens": written}
        return {
            "id": f"msg_{id}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
            "content": content,
            "stop_reason": reasons[say.stop],
            "usage": {**usage, "output_tokens": say.tokens, "service_tier": "standard"},
        }

    def events(self, body, response):
        usage = response["usage"]
        begun = {**response, "content": [], "stop_reason": None, "usage": {**usage, "output_tokens": 1}}
        yield {"type": "message_start", "message": begun}
        for index, block in enumerate(response["content"]):
            blank = {"text": "", "thinking": "", "signature": "", "input": {}}
            started = {name: blank.get(name, part) for name, part in block.items()}
            yield {"type": "content_block_start", "index": index, "content_block": started}
            deltas = [{"type": "text_delta", "text": word} for word in _words(block.get("text", ""))]
            deltas += [{"type": f"{n}_delta", n: block[n]} for n in ("thinking", "signature") if n in block]
            if "input" in block:
                deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
            for number, delta in enumerate(deltas):
                yield {"type": "content_block_delta", "index": index, "delta": delta}
                if number == 0 and "text" in delta:
                    yield FIRST_WORDS
            yield {"type": "content_block_stop", "index": index}
        ending = {
            "delta": {"stop_reason": response["stop_reason"]},
            "usage": {"output_tokens": usage["output_tokens"]},
        }
        yield {"type": "message_delta", **ending}
        yield {"type": "message_stop"}


class Embeddings:
    name = "embeddings"

    def read(self, body):
        return [body["input"]] if isinstance(body["input"], str) else body["input"], [], [], 0

    def check(self, body):
        return None

    def respond(self, body, say, id, tier, tokens_in, written):
        texts = enumerate(self.read(body)[0])
        data = [{"object": "embedding", "index": n, "embedding": [len(text), 1.0]} for n, text in texts]
        usage = {"prompt_tokens": tokens_in, "total_tokens": tokens_in}
        return {"object": "list", "model": body["model"], "data": data, "usage": usage}


BY_PATH = {
    "/v1/chat/completions": Chat(),
    "/v1/responses": Responses(),
    "/v1/messages": Messages(),
    "/v1/embeddings": Embeddings(),
}
