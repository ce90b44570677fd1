"""The routes and metrics of `noria serve`."""

import json
import os
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

from compatibility.harness import (
    GREEDY,
    NORIA,
)
from compatibility.surface.facts import CHAT, COMPLETIONS, MESSAGES, MODEL, TOOL, json_types
from prometheus_client.parser import text_string_to_metric_families

KEY, RESPONSES, ANTHROPIC = "secret", "/v1/responses", "/v1/messages"


@contextmanager
def _server(*options):
    """Start `noria serve` on loopback, and give its process and port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*NORIA, "serve", MODEL, "--port", str(port), *GREEDY.split(), *options]
    with subprocess.Popen(command, env=os.environ | {"NORIA_API_KEY": KEY}) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionRefusedError):
                    socket.create_connection(("127.0.0.1", port)).close()
                    break
                time.sleep(0.05)
            yield process, port
        finally:
            process.kill()


def _exchange(port, method, path, body, extra):
    """The status, media type and text of the reply to one request."""
    headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"} | extra
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.headers.get_content_type(), response.read().decode()


def _events(text):
    return [line[6:] for line in text.split("\n") if line.startswith("data: ")]


def _http_requests():
    """Each request's name, with its method, path, body and extra headers."""
    chat, text = {"messages": MESSAGES}, {"prompt": "Hello"}
    sampling = {
        "model": "any", "n": 2, "seed": 1, "temperature": 1, "top_k": 5, "top_p": 0.9, "min_p": 0,
        "repeat_penalty": 1.1, "presence_penalty": 1, "frequency_penalty": 1, "stop": "never",
        "logit_bias": {"1": -100}, "max_completion_tokens": 4,
    }  # fmt: skip
    forced = {"tools": [TOOL], "tool_choice": "required", "max_tokens": 400}
    answered = {
        "chat": (CHAT, chat),
        "chat with sampling": (CHAT, chat | sampling),
        "chat with logprobs": (CHAT, chat | {"logprobs": True, "top_logprobs": 2}),
        "chat with reasoning": (CHAT, chat | {"chat_template_kwargs": {"enable_thinking": True}}),
        "chat with a tool call": (CHAT, chat | forced),
        "chat in JSON": (CHAT, chat | {"response_format": {"type": "json_object"}}),
        "completion": (COMPLETIONS, text),
        "completion of ids": (COMPLETIONS, {"prompt": [[5, 6], [7]]} | sampling),
        "completion with logprobs": (COMPLETIONS, text | {"logprobs": 2}),
    }
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    for name, (path, body) in answered.items():
        yield name, "POST", path, body, {}
        yield f"{name}, streamed", "POST", path, body | streaming, {}
    for path in ("/", "/health", "/v1/models"):
        yield f"GET {path}", "GET", path, None, {}
        yield f"GET {path} without the key", "GET", path, None, {"Authorization": ""}
    yield "unknown route", "GET", "/unknown", None, {}
    yield "wrong method", "GET", CHAT, None, {}
    yield "foreign origin", "POST", CHAT, chat, {"Origin": "null"}
    yield "missing field", "POST", CHAT, {}, {}
    # `"echo": true` is answered now. Every release refuses this value in the recorded way.
    yield "unsupported field", "POST", COMPLETIONS, text | {"echo": "twice"}, {}
    yield "long prompt", "POST", COMPLETIONS, {"prompt": "a" * 2000}, {}
    # The metrics come last, so that they have both answers and refusals to count.
    yield "GET /metrics without the key", "GET", "/metrics", None, {"Authorization": ""}
    yield "GET /metrics", "GET", "/metrics", None, {}


def http():
    facts = {}
    with _server() as (process, port):
        for name, method, path, body, extra in _http_requests():
            status, media_type, text = _exchange(port, method, path, body, extra)
            facts[f"{name}: status"] = f"{status} {media_type}"
            if media_type == "text/event-stream":
                *events, last = _events(text)
                facts |= _reply_facts(name, [*map(json.loads, events)]) | {f"{name}: end": last}
            elif media_type == "application/json":
                facts |= _reply_facts(name, [json.loads(text)])
            elif path == "/metrics":
                facts |= _metric_facts(text)
        process.terminate()
        return facts | {"exit code after SIGTERM": process.wait(60)}


def _reply_facts(name, replies):
    """The types of all fields, and the values that clients branch on."""
    facts = json_types(name, *replies)
    for reply in replies:
        facts |= {
            f"{name}: {key}={reply[key]}": True for key in ("object", "status") if key in reply
        }
        if error := reply.get("error"):
            facts[f"{name}: error"] = [error[key] for key in ("type", "param", "code")]
        for choice in reply.get("choices", ()):
            if reason := choice["finish_reason"]:
                facts[f"{name}: finish_reason of {choice['index']}"] = reason
    return facts


def _metric_facts(text):
    facts = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            facts[f"metric {sample.name}"] = " ".join([family.type, *sorted(sample.labels)])
            facts |= {f"metric {sample.name} {k}={v}": True for k, v in sample.labels.items()}
    return facts


def _other_requests():
    """Each request's name, with its path, and its body if it is a POST."""
    function, limit = TOOL["function"], {"max_tokens": 400}
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    response = {"input": "Hello"}
    message = {"model": "tuned", "messages": MESSAGES, "max_tokens": 8}
    as_function = {"tools": [{"type": "function", **function}], "max_output_tokens": 400}
    as_tool = {"tools": [{"name": function["name"], "input_schema": function["parameters"]}]}
    answered = {
        "response": (RESPONSES, response),
        "response with reasoning": (RESPONSES, response | thinking),
        "response with a call": (RESPONSES, response | as_function | {"tool_choice": "required"}),
        "message": (ANTHROPIC, message),
        "message with thinking": (ANTHROPIC, message | thinking),
        "message with a call": (
            ANTHROPIC, message | as_tool | limit | {"tool_choice": {"type": "any"}},
        ),
        "/completion": ("/completion", {"prompt": "Hello", "n_probs": 2, "return_tokens": True}),
        "chat with an adapter": (CHAT, {"model": "tuned", "messages": MESSAGES}),
    }  # fmt: skip
    for name, (path, body) in answered.items():
        yield name, path, body
        yield f"{name}, streamed", path, body | {"stream": True}
    yield "echo", COMPLETIONS, {"prompt": "Hello", "echo": True, "logprobs": 1, "max_tokens": 0}
    yield "unknown adapter", CHAT, {"model": "unknown", "messages": MESSAGES}
    yield "lost response", RESPONSES, response | {"previous_response_id": "resp_0"}
    yield "message without messages", ANTHROPIC, {"max_tokens": 8}
    yield "count", f"{ANTHROPIC}/count_tokens", message
    yield "embeddings", "/v1/embeddings", {"input": ["Hello"]}
    yield "embeddings in base64", "/v1/embeddings", {"input": "a", "encoding_format": "base64"}
    yield "/tokenize", "/tokenize", {"content": "Hello"}
    yield "/tokenize with pieces", "/tokenize", {"content": "Hello", "with_pieces": True}
    yield "/detokenize", "/detokenize", {"tokens": [258]}
    yield "/apply-template", "/apply-template", {"messages": MESSAGES}
    yield "/props", "/props", None
    yield "one model", "/v1/models/tuned", None


def other_apis():
    """The Responses, Anthropic, embeddings and llama-server APIs."""
    facts, seen = {}, {}
    with _server("--embedder", "models/embedder", "--adapter", "tuned=models/adapter") as (_, port):

        def note(name, method, path, body=None):
            status, media_type, text = _exchange(port, method, path, body, {})
            facts[f"{name}: status"] = f"{status} {media_type}"
            is_stream = media_type == "text/event-stream"
            replies = [json.loads(each) for each in _events(text) if each != "[DONE]"]
            for reply in replies if is_stream else [json.loads(text)]:
                if (kind := reply.get("type", "reply")) != "ping":  # Only a slow answer has one.
                    seen.setdefault(f"{name}, {kind}", []).append(reply)

        for name, path, body in _other_requests():
            note(name, "POST" if body else "GET", path, body)
        for method in ("GET", "DELETE"):
            note(f"{method} a response", method, f"{RESPONSES}/{seen['response, reply'][0]['id']}")
    for name, replies in seen.items():
        facts |= json_types(name, *replies)
    return facts
