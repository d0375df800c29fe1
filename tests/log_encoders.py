"""Builds conversations, and encodes their exchanges as each observability library logs them."""

import copy
import csv
import io
import json
import zipfile

MODEL = "claude-fable-5-1"
URL = "https://api.anthropic.com/v1/messages"
START_TIME = 1_800_000_000
TOOL = {"name": "get_weather", "description": "Get the forecast.", "input_schema": {"type": "object"}}
THINKING_TYPES = ("thinking", "redacted_thinking")


def make_exchanges(name="Rome", edit_request=None, model=MODEL, has_thinking=True):
    """Return five exchanges with every reply shape. `edit_request(request, turn)` changes a copy of each request."""

    def make_thinking(label):
        return {"type": "thinking", "thinking": "Hm.", "signature": f"c2ln{name}{label}"}

    def make_call(label):
        return {"type": "tool_use", "id": f"toolu_{name}{label}", "name": "get_weather", "input": {"city": name}}

    def make_text(text):
        return {"type": "text", "text": text}

    redacted = {"type": "redacted_thinking", "data": f"{name}{'QUJD' * 20}"}
    replies = [
        [make_thinking(0), make_call(0)],
        [make_thinking(1), redacted, make_text("Two more."), make_call(1), make_thinking(2), make_call(2)],
        [make_thinking(3), make_text(f"It is warm and sunny in {name} for the whole of this week.")],
        [make_thinking(4), make_text("No.")],
        [make_thinking(5), make_text("Bye.")],
    ]
    messages = [{"role": "user", "content": f"How is {name}?"}]
    exchanges = []
    for turn, blocks in enumerate(replies):
        content = [block for block in blocks if has_thinking or block["type"] not in THINKING_TYPES]
        request = {"model": model, "max_tokens": 9, "system": "Be brief.", "tools": [TOOL], "messages": messages}
        request = copy.deepcopy(request)
        if edit_request:
            edit_request(request, turn)
        response = {"id": f"msg_{name}{turn}", "type": "message", "role": "assistant", "model": model}
        response |= {"content": content, "stop_reason": "end_turn", "usage": {"input_tokens": 70, "output_tokens": 8}}
        exchanges.append({"request": request, "status": 200, "response": response})
        results = [
            {"type": "tool_result", "tool_use_id": block["id"], "content": "18 C"}
            for block in list_blocks(content, "tool_use")
        ]
        question = {"role": "user", "content": results or f"Question {turn}?"}
        messages = [*messages, {"role": "assistant", "content": content}, question]
    return exchanges


def list_blocks(content, *types):
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [block for block in blocks if not types or block["type"] in types]


def join_text(content):
    return "".join(block["text"] for block in list_blocks(content, "text"))


def encode_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def prepend_system(request):
    system = [{"role": "system", "content": request["system"]}] if request.get("system") else []
    return system + request["messages"]


def encode_any_value(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": encode_attributes(value)}}
    if isinstance(value, list):
        return {"arrayValue": {"values": [*map(encode_any_value, value)]}}
    if isinstance(value, bool):
        return {"boolValue": value}
    return {"intValue": str(value)} if isinstance(value, int) else {} if value is None else {"stringValue": value}


def encode_attributes(attributes):
    return [{"key": key, "value": encode_any_value(value)} for key, value in attributes.items()]


def build_otlp(scope_name, *attribute_sets):
    spans = [
        {"spanId": "req_1", "startTimeUnixNano": f"{START_TIME}000000000", "attributes": encode_attributes(attributes)}
        for attributes in attribute_sets
    ]
    resource = {"attributes": encode_attributes({"team": "travel"})}
    return {"resourceSpans": [{"resource": resource, "scopeSpans": [{"scope": {"name": scope_name}, "spans": spans}]}]}


def build_genai_attributes(exchange, convert_thinking, encode=json.dumps, has_tools=True):
    def convert_blocks(content):
        parts = []
        for block in list_blocks(content):
            if block["type"] in THINKING_TYPES:
                parts += convert_thinking(block)
            elif block["type"] == "text":
                parts.append({"type": "text", "content": block["text"]})
            elif block["type"] == "tool_use":
                parts.append(
                    {"type": "tool_call", "id": block["id"], "name": block["name"], "arguments": block["input"]}
                )
            elif block["type"] == "tool_result":
                parts.append(
                    {"type": "tool_call_response", "id": block["tool_use_id"], "response": block.get("content")}
                )
            else:
                parts.append(block)
        return parts

    request = exchange["request"]
    response = exchange["response"]
    messages = [
        {"role": message["role"], "parts": convert_blocks(message["content"])} for message in request["messages"]
    ]
    attributes = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": request["model"],
        "gen_ai.system_instructions": encode(convert_blocks(request.get("system"))),
        "gen_ai.input.messages": encode(messages),
        "gen_ai.output.messages": encode([{"role": "assistant", "parts": convert_blocks(response["content"])}]),
        "gen_ai.response.id": response["id"],
        "gen_ai.usage.input_tokens": 70,
        "gen_ai.usage.output_tokens": 8,
    }
    return attributes | ({"gen_ai.tool.definitions": encode(request.get("tools", []))} if has_tools else {})


def build_sdk_span(exchange):
    def convert_thinking(block):
        is_redacted = "data" in block
        return [
            {"type": "anthropic_redacted_thinking"}
            if is_redacted
            else {"type": "reasoning", "content": block["thinking"]}
        ]

    return build_otlp("com.anthropic.sdk.python", build_genai_attributes(exchange, convert_thinking, has_tools=False))


def build_genai_span(exchange):
    def convert_thinking(block):
        return [{"type": "reasoning", "content": block.get("thinking") or block.get("data", "")}]

    attributes = build_genai_attributes(exchange, convert_thinking, encode=lambda value: value)
    return build_otlp("opentelemetry.instrumentation.genai.anthropic", attributes)


def build_openllmetry_span(exchange):
    def convert_thinking(block):
        return [] if "data" in block else [{"type": "reasoning", "content": block["thinking"]}]

    return build_otlp("opentelemetry.instrumentation.anthropic", build_genai_attributes(exchange, convert_thinking))


def build_logfire_spans(exchange):
    attributes = build_genai_attributes(exchange, lambda block: [block])
    request_attributes = {
        name: value for name, value in attributes.items() if "output" not in name and "response" not in name
    }
    return build_otlp("logfire.anthropic", request_attributes, attributes)


def build_pydantic_spans(exchange):
    attributes = build_genai_attributes(
        exchange, lambda block: [{"type": "thinking", "content": block.get("thinking", "")}]
    )
    return build_otlp("pydantic-ai", attributes, attributes | {"gen_ai.operation.name": "invoke_agent"})


def build_openinference_span(exchange):
    attributes = {
        "openinference.span.kind": "LLM",
        "llm.model_name": exchange["request"]["model"],
        "input.value": json.dumps(exchange["request"] | {"extra_headers": {"x-trace": "1"}}),
        "output.value": json.dumps(exchange["response"]),
    }
    return build_otlp("openinference.instrumentation.anthropic", attributes)


def list_langchain_messages(messages, is_streamed=False):
    """Return the `role`, `content` and other fields of the LangChain messages for `messages`."""
    converted = []
    for message in messages:
        content = message["content"]
        for result in list_blocks(content, "tool_result"):
            converted.append({"role": "tool", "content": result.get("content"), "tool_call_id": result["tool_use_id"]})
        calls = [
            {"id": call["id"], "name": call["name"], "args": call["input"]} for call in list_blocks(content, "tool_use")
        ]
        blocks = [dict(block) for block in list_blocks(content) if block["type"] != "tool_result"]
        for index, block in enumerate(blocks if is_streamed else ()):
            block["index"] = index
            if block["type"] == "tool_use":
                block |= {"input": {}, "partial_json": json.dumps(block["input"]), "caller": {"type": "direct"}}
        if blocks:
            converted.append({"role": message["role"], "content": blocks, "tool_calls": calls})
    return converted


def build_langfuse_span(exchange):
    request = exchange["request"]
    tools = [{"role": "tool", "content": tool} for tool in request.get("tools", [])]
    attributes = {
        "langfuse.observation.type": "generation",
        "langfuse.observation.model.name": request["model"],
        "langfuse.observation.input": json.dumps(list_langchain_messages(prepend_system(request)) + tools),
        "langfuse.observation.output": json.dumps(list_langchain_messages([exchange["response"]], True)[0]),
        "langfuse.observation.usage_details": json.dumps({"input": 70, "output": 8}),
    }
    return build_otlp("langfuse-sdk", attributes)


def build_run(inputs, outputs, **extra):
    extra |= {"metadata": {"team": "travel"}}
    return {
        "id": "req_1",
        "run_type": "llm",
        "start_time": "2027-01-15T08:00:00",
        "inputs": inputs,
        "outputs": outputs,
        "extra": extra,
    }


def build_langchain_run(exchange):
    def serialize_message(message):
        names = {"user": "Human", "assistant": "AI", "tool": "Tool", "system": "System"}
        class_name = names[message.pop("role")] + "Message"
        return {"lc": 1, "type": "constructor", "id": ["langchain", class_name], "kwargs": message}

    request = exchange["request"]
    reply = list_langchain_messages([exchange["response"]], True)[0] | {"usage_metadata": exchange["response"]["usage"]}
    return build_run(
        {"messages": [[*map(serialize_message, list_langchain_messages(prepend_system(request)))]]},
        {"generations": [[{"message": serialize_message(reply)}]]},
        invocation_params={"model": request["model"], "tools": request.get("tools")},
    )


def build_openinference_langchain_span(exchange):
    run = build_langchain_run(exchange)
    attributes = {
        "openinference.span.kind": "LLM",
        "llm.model_name": exchange["request"]["model"],
        "llm.invocation_parameters": json.dumps(run["extra"]["invocation_params"]),
        "input.value": json.dumps(run["inputs"]),
        "output.value": json.dumps(run["outputs"]),
    }
    return build_otlp("openinference.instrumentation.langchain", attributes)


def build_log_record(exchange):
    attributes = build_genai_attributes(exchange, lambda block: [block], encode=lambda value: value)
    record = {
        "eventName": "gen_ai.client.inference.operation.details",
        "timeUnixNano": f"{START_TIME}000000000",
        "attributes": encode_attributes(attributes),
    }
    resource = {"attributes": encode_attributes({"team": "travel"})}
    return {"resourceLogs": [{"resource": resource, "scopeLogs": [{"scope": {"name": "a"}, "logRecords": [record]}]}]}


def encode_console_span(exchange):
    span = {
        "name": "chat",
        "context": {"trace_id": "0x01", "span_id": "0x02", "trace_state": "[]"},
        "start_time": "2027-01-15T08:00:00.000000Z",
        "status": {"status_code": "UNSET"},
        "attributes": build_genai_attributes(exchange, lambda block: [block]),
        "events": [],
        "resource": {"attributes": {"team": "travel"}, "schema_url": ""},
    }
    return json.dumps(span, indent=4).encode() + b"\n"


def build_logfire_version_1_span(exchange):
    reply = {"role": "assistant", "content": join_text(exchange["response"]["content"])}
    attributes = {
        "logfire.span_type": "span",
        "request_data": json.dumps(exchange["request"]),
        "response_data": json.dumps({"message": reply, "usage": exchange["response"]["usage"]}),
    }
    return build_otlp("logfire.anthropic", attributes)


def build_openai_message(content, is_streamed=False):
    message = {"role": "assistant", "content": "", "thinking_blocks": [], "tool_calls": []}
    for index, block in enumerate(list_blocks(content)):
        if block["type"] == "text":
            message["content"] += block["text"]
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": json.dumps(block["input"])}
            call_index = len(message["tool_calls"]) if is_streamed else index
            message["tool_calls"].append({"index": call_index, "id": block["id"], "function": function})
        elif block["type"] in THINKING_TYPES:
            message["thinking_blocks"].append(
                block | ({"text_offset": len(message["content"])} if message["content"] else {})
            )
    return message


def build_wrapped_run(exchange):
    inputs = {name: value for name, value in exchange["request"].items() if name != "system"}
    outputs = {name: value for name, value in exchange["response"].items() if name not in ("type", "usage")}
    message = build_openai_message(outputs["content"], is_streamed=True)
    if message["tool_calls"]:
        outputs |= {"content": message["content"] or None, "tool_calls": message["tool_calls"]}
    outputs["usage_metadata"] = exchange["response"]["usage"]
    return build_run(inputs | {"messages": prepend_system(exchange["request"])}, outputs)


def build_litellm_payload(exchange, is_streamed=False):
    message = build_openai_message(exchange["response"]["content"], is_streamed)
    return {
        "id": "req_1",
        "call_type": "anthropic_messages",
        "status": "success",
        "stream": is_streamed,
        "startTime": START_TIME,
        "model": exchange["request"]["model"],
        "request_tags": ["team: travel"],
        "messages": prepend_system(exchange["request"]),
        "model_parameters": {"tools": exchange["request"].get("tools")},
        "response": {"choices": [{"message": message}], "usage": {"prompt_tokens": 70, "completion_tokens": 8}},
    }


def build_litellm_chat_payload(exchange):
    messages = [
        build_openai_message(message["content"]) if message["role"] == "assistant" else message
        for message in list_langchain_messages(prepend_system(exchange["request"]))
    ]
    return build_litellm_payload(exchange) | {"call_type": "acompletion", "messages": messages}


def list_events(response):
    events = [{"type": "message_start", "message": response | {"content": []}}]
    for index, block in enumerate(response["content"]):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_stop", "index": index})
    return events


def format_stream(response):
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in list_events(response))


def build_bedrock_record(exchange):
    body = {name: value for name, value in exchange["request"].items() if name != "model"}
    return {
        "schemaType": "ModelInvocationLog",
        "timestamp": "2027-01-15T08:00:00Z",
        "requestMetadata": {"team": "travel"},
        "operation": "InvokeModelWithResponseStream",
        "modelId": f"us.anthropic.{exchange['request']['model']}",
        "input": {"inputBodyJson": body},
        "output": {"outputBodyJson": list_events(exchange["response"])},
    }


def build_claude_trace_record(exchange):
    request = {"timestamp": START_TIME, "url": URL, "headers": {"Team": "travel"}, "body": exchange["request"]}
    return {"request": request, "response": {"status_code": 200, "body_raw": format_stream(exchange["response"])}}


def build_claude_tap_record(exchange):
    content = [block | ({"signature": ""} if "signature" in block else {}) for block in exchange["response"]["content"]]
    return {
        "timestamp": "2027-01-15T08:00:00+00:00",
        "turn": 1,
        "duration_ms": 5,
        "request": {
            "method": "POST",
            "path": "/v1/messages",
            "headers": {"team": "travel"},
            "body": exchange["request"],
        },
        "response": {"status": 200, "body": exchange["response"] | {"content": content}},
    }


def build_table_row(exchange):
    bodies = {"request_json": json.dumps(exchange["request"]), "response_json": json.dumps(exchange["response"])}
    return {"ts": START_TIME * 1000, "team": "travel", **bodies}


def encode_tnetstring(value):
    if isinstance(value, dict):
        data = b"".join(encode_tnetstring(item) for pair in value.items() for item in pair)
    elif isinstance(value, list):
        data = b"".join(map(encode_tnetstring, value))
    else:
        data = value if isinstance(value, bytes) else str(value).encode()
    return b"%d:%b%b" % (len(data), data, {dict: b"}", list: b"]", bytes: b",", str: b";", int: b"#"}[type(value)])


def encode_mitmproxy_flow(exchange):
    request = {"scheme": b"https", "host": "api.anthropic.com", "path": b"/v1/messages", "method": b"POST"}
    request |= {"headers": [[b"team", b"travel"]], "timestamp_start": START_TIME}
    response = {"status_code": 200, "content": format_stream(exchange["response"]).encode()}
    return encode_tnetstring(
        {"request": request | {"content": json.dumps(exchange["request"]).encode()}, "response": response}
    )


def encode_sdk_debug_lines(exchange):
    options = {"method": "post", "url": "/v1/messages", "headers": {"team": "travel"}, "span_attributes": join_text}
    prefix = "[2027-01-15 08:00:00 - anthropic._base_client:704 - DEBUG]"
    return (
        f"{prefix} Request options: {options | {'json_data': exchange['request']}!r}\n"
        f"{prefix} HTTP Response: POST {URL} \"200 OK\" Headers({{'request-id': 'req_1'}})\n"
    ).encode()


def encode_inspect_archive(exchanges, call_count=None):
    """Return an `.eval` archive with one sample, in which the first `call_count` events have their API call."""

    def convert_message(message):
        content = [
            {"type": "reasoning", "redacted": True, "reasoning": block.get("signature") or block["data"]}
            if block["type"] in THINKING_TYPES
            else block
            for block in list_blocks(message["content"])
            if block["type"] != "tool_use"
        ]
        calls = [
            {"id": call["id"], "function": call["name"], "arguments": call["args"]}
            for call in message.get("tool_calls", ())
        ]
        return message | {"content": content, "tool_calls": calls}

    pool = []
    events = []
    for exchange in exchanges:
        request = dict(exchange["request"])
        reply = convert_message(list_langchain_messages([exchange["response"]])[0])
        event = {
            "uuid": "req_1",
            "event": "model",
            "model": f"anthropic/{request['model']}",
            "timestamp": "2027-01-15T08:00:00Z",
        }
        event["input"] = [*map(convert_message, list_langchain_messages(prepend_system(request)))]
        event["tools"] = request.get("tools")
        event["output"] = {"choices": [{"message": reply}], "usage": exchange["response"]["usage"]}
        messages = request.pop("messages")
        ranges = [[len(pool), len(pool) + len(messages)]]
        pool += messages
        if call_count is None or len(events) < call_count:
            event["call"] = {"request": request, "response": exchange["response"], "call_refs": ranges}
        events.append(event)
    sample = {
        "epoch": 1,
        "target": "",
        "metadata": {"team": "travel"},
        "events": events,
        "events_data": {"calls": pool},
    }
    text = json.dumps(sample).replace('"c2lnRome1"', '"attachment://1"', 2)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("samples/1_epoch_1.json", text[:-1] + ', "attachments": {"1": "c2lnRome1"}}')
    return buffer.getvalue()


def encode_parquet(exchanges):
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist([*map(build_table_row, exchanges)])
    times = table["ts"].cast(pyarrow.timestamp("ms", "UTC")).cast(pyarrow.timestamp("ns", "UTC"))
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(table.set_column(0, "ts", times), buffer, row_group_size=2)
    return buffer.getvalue()


def encode_csv(exchanges):
    buffer = io.StringIO()
    rows = [*map(build_table_row, exchanges)]
    writer = csv.DictWriter(buffer, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue().encode()


def list_fragments(exchange):
    """Return the line that a container prints for `exchange`, split as a runtime splits a long line."""
    text = f"INFO {json.dumps(exchange | {'team': 'travel'})}\n"
    return ["INFO ready\n", *(text[start : start + 500] for start in range(0, len(text), 500))]


def encode_docker_entries(exchange):
    entry_fields = {"stream": "stdout", "time": "2027-01-15T08:00:00.000000000Z"}
    return encode_lines({"log": fragment, **entry_fields} for fragment in list_fragments(exchange))


def encode_cri_entries(exchange):
    entries = (f"F {text}" if text.endswith("\n") else f"P {text}\n" for text in list_fragments(exchange))
    return "".join(f"2027-01-15T08:00:00Z stdout {entry}" for entry in entries).encode()


def encode_prefixed_lines(exchange):
    prefix = "2027-01-15 08:00:00,000 INFO"
    return f"{prefix} ready\n{prefix} {json.dumps(exchange | {'team': 'travel'})}\n".encode()


def make_lines_encoder(build_record):
    return lambda exchanges: encode_lines(map(build_record, exchanges))


def make_concatenating_encoder(encode_exchange):
    return lambda exchanges: b"".join(map(encode_exchange, exchanges))


# Each encodes a list of exchanges as a file, with the time `START_TIME` and the label `team` = "travel".
EXACT_ENCODERS = {
    "capture": make_lines_encoder(lambda exchange: exchange | {"timestamp": START_TIME, "labels": {"team": "travel"}}),
    "renamed response": make_lines_encoder(
        lambda exchange: {
            "ts": START_TIME,
            "team": "travel",
            "request": exchange["request"],
            "out": exchange["response"],
        }
    ),
    "nested": make_lines_encoder(
        lambda exchange: {"time": START_TIME, "team": "travel", "url": "/ingest", "data": exchange}
    ),
    "shipper batch": lambda exchanges: encode_lines(
        [{"logEvents": [{"message": json.dumps(build_bedrock_record(exchange))} for exchange in exchanges]}]
    ),
    "openinference": make_lines_encoder(build_openinference_span),
    "bedrock": make_lines_encoder(build_bedrock_record),
    "claude-trace": make_lines_encoder(build_claude_trace_record),
    "mitmproxy": make_concatenating_encoder(encode_mitmproxy_flow),
    "inspect": encode_inspect_archive,
    "parquet": encode_parquet,
    "csv": encode_csv,
    "docker": make_concatenating_encoder(encode_docker_entries),
    "cri": make_concatenating_encoder(encode_cri_entries),
    "prefixed lines": make_concatenating_encoder(encode_prefixed_lines),
}
PARTIAL_ENCODERS = {
    "otel-sdk": make_lines_encoder(build_sdk_span),
    "otel-genai": make_lines_encoder(build_genai_span),
    "openllmetry": make_lines_encoder(build_openllmetry_span),
    "logfire": make_lines_encoder(build_logfire_spans),
    "otel log records": make_lines_encoder(build_log_record),
    "otel console": make_concatenating_encoder(encode_console_span),
    "openinference-langchain": make_lines_encoder(build_openinference_langchain_span),
    "logfire version 1": make_lines_encoder(build_logfire_version_1_span),
    "pydantic-ai": make_lines_encoder(build_pydantic_spans),
    "langfuse": make_lines_encoder(build_langfuse_span),
    "langsmith-langchain": make_lines_encoder(build_langchain_run),
    "langsmith-wrap": make_lines_encoder(build_wrapped_run),
    "litellm-messages": make_lines_encoder(build_litellm_payload),
    "litellm-messages streamed": make_lines_encoder(lambda exchange: build_litellm_payload(exchange, True)),
    "litellm-chat": make_lines_encoder(build_litellm_chat_payload),
    "claude-tap": make_lines_encoder(build_claude_tap_record),
    "inspect without later calls": lambda exchanges: encode_inspect_archive(exchanges, call_count=2),
    "sdk-debug": make_concatenating_encoder(encode_sdk_debug_lines),
}
ENCODERS = EXACT_ENCODERS | PARTIAL_ENCODERS
