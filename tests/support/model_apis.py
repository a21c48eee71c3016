"""One model turn as a stream of events, in each API that the CLIs speak. A turn is text or one tool call."""

import json

INPUT_TOKENS, OUTPUT_TOKENS = 100, 20


def pieces(text):
    """Several, so that a reader has to join them."""
    size = max(1, len(text) // 3)
    return [text[at : at + size] for at in range(0, len(text), size)]


def anthropic(serial, model, text, tool):
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS}
    message = {"id": f"msg_{serial}", "type": "message", "role": "assistant", "model": model, "usage": usage}
    yield {"type": "message_start", "message": {**message, "content": [], "stop_reason": None}}
    if tool:
        block = {"type": "tool_use", "id": f"toolu_{serial}", "name": tool[0], "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(tool[1])}]
    else:
        block, deltas = {"type": "text", "text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces(text)]
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    yield from ({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas)
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "tool_use" if tool else "end_turn"}, "usage": usage}
    yield {"type": "message_stop"}


def responses(serial, model, text, tool):
    item = {"id": f"item_{serial}", "status": "completed"}
    if tool:
        item |= {
            "type": "function_call",
            "call_id": f"call_{serial}",
            "name": tool[0],
            "arguments": json.dumps(tool[1]),
        }
    else:
        item |= {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    usage = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}
    response = {"id": f"resp_{serial}", "object": "response", "model": model}
    yield {"type": "response.created", "response": response}
    yield {"type": "response.output_item.done", "output_index": 0, "item": item}
    yield {
        "type": "response.completed",
        "response": {**response, "status": "completed", "output": [item], "usage": usage},
    }


def chat(serial, model, text, tool):
    def chunk(delta, finish_reason=None, **more):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        head = {"id": f"chatcmpl-{serial}", "object": "chat.completion.chunk", "created": 0, "model": model}
        return {**head, "choices": [choice], **more}

    yield chunk({"role": "assistant", "content": ""})
    if tool:
        function = {"name": tool[0], "arguments": json.dumps(tool[1])}
        yield chunk({"tool_calls": [{"index": 0, "id": f"call_{serial}", "type": "function", "function": function}]})
    else:
        yield from (chunk({"content": piece}) for piece in pieces(text))
    usage = {
        "prompt_tokens": INPUT_TOKENS,
        "completion_tokens": OUTPUT_TOKENS,
        "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    yield chunk({}, "tool_calls" if tool else "stop", usage=usage)
    yield "[DONE]"


def gemini(serial, model, text, tool):
    def chunk(part, **more):
        return {"candidates": [{"index": 0, "content": {"role": "model", "parts": [part]}, **more}]}

    if tool:
        yield chunk({"functionCall": {"name": tool[0], "args": tool[1]}})
    else:
        yield from (chunk({"text": piece}) for piece in pieces(text))
    usage = {
        "promptTokenCount": INPUT_TOKENS,
        "candidatesTokenCount": OUTPUT_TOKENS,
        "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
    }
    yield {**chunk({"text": ""}, finishReason="STOP"), "usageMetadata": usage}


def stopping(events, reason):
    for event in events:
        match event:
            case {"type": "message_delta"}:
                event["delta"]["stop_reason"] = reason
            case {"choices": [{"finish_reason": str()} as choice]}:
                choice["finish_reason"] = reason
        yield event


BY_PATH = {"/messages": anthropic, "/responses": responses, "/chat/completions": chat, ":streamGenerateContent": gemini}
