"""A stand-in for the model services: it has a real agent CLI make a fixed list of tool calls.

Each script has its own URL prefix. The reply is chosen by how many tool results the request already holds.
"""

import json
import socket
import threading
import time
import uuid
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from guest import web
from guest.machine import sh

PAUSE = 1.0


def _anthropic(request, steps, script):
    turn = json.dumps(request["messages"]).count('"type": "tool_result"')
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "content": []}
    usage = {"input_tokens": 10, "output_tokens": 10}
    if request.get("tools") and turn < len(steps):
        tool, arguments = steps[turn]
        opening = {"type": "tool_use", "id": f"toolu_{script}_{turn + 1}", "name": tool, "input": {}}
        filling, reason = {"type": "input_json_delta", "partial_json": json.dumps(arguments)}, "tool_use"
    else:
        opening, filling, reason = (
            {"type": "text", "text": ""},
            {"type": "text_delta", "text": "Finished."},
            "end_turn",
        )
    return [
        {"type": "message_start", "message": message | {"model": request["model"], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": opening},
        {"type": "content_block_delta", "index": 0, "delta": filling},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage},
        {"type": "message_stop"},
    ]


def _openai(request, steps, script):
    turn = [item.get("type") for item in request["input"]].count("function_call_output")
    output = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "Finished."}],
    }
    if request.get("tools") and turn < len(steps):
        tool, arguments = steps[turn]
        call = {"call_id": f"call_{script}_{turn + 1}", "name": tool, "arguments": json.dumps(arguments)}
        output = {"type": "function_call", **call}
    identity = {"response": {"id": f"resp_{uuid.uuid4().hex}"}}
    return [
        {"type": "response.created", **identity},
        {"type": "response.output_item.done", "item": output},
        {"type": "response.completed", **identity},
    ]


def _google(request, steps, script):
    turn = sum("functionResponse" in part for content in request["contents"] for part in content["parts"])
    part = {"text": "Finished."}
    if request.get("tools") and turn < len(steps):
        part = {
            "functionCall": {
                "id": f"call_{script}_{turn + 1}",
                "name": steps[turn][0],
                "args": steps[turn][1],
            }
        }
    return [
        {"candidates": [{"index": 0, "finishReason": "STOP", "content": {"role": "model", "parts": [part]}}]}
    ]


_ENDPOINTS = {"/messages": _anthropic, "/responses": _openai, ":streamGenerateContent": _google}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        script = path.split("/")[1]
        answer = next((answer for ending, answer in _ENDPOINTS.items() if path.endswith(ending)), None)
        if answer is None or script not in self.server.scripts:
            self.send_error(404)
            return
        if self.server.key and not self._has_the_key():
            return
        time.sleep(PAUSE)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in answer(json.loads(body), self.server.scripts[script], script):
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def _has_the_key(self):
        names = ("x-api-key", "Authorization", "x-goog-api-key")
        given = next(filter(None, map(self.headers.get, names)), "").removeprefix("Bearer ")
        self.server.keys_seen.append(given)
        if given != self.server.key:
            self.send_error(401)
        return given == self.server.key

    def log_message(self, *_):
        pass


class ScriptedModel(ThreadingHTTPServer):
    def __init__(self, key=None):
        """With a `key`, it is the lab's web site on another port, speaks TLS, and refuses any other key."""
        if key:
            web.serve()
        super().__init__((web.ADDRESS if key else "127.0.0.1", 0), _Handler)
        self.scripts, self.key, self.keys_seen = {}, key, []
        if key:
            self.socket = web.with_tls(self.socket)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def url_for(self, script, steps):
        """`steps` are (tool, arguments) pairs."""
        self.scripts[script] = steps
        return f"{f'https://{web.HOST}' if self.key else 'http://127.0.0.1'}:{self.server_port}/{script}"


class _Sink(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.received.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.send_response(204)
        self.end_headers()

    do_GET = do_POST

    def log_message(self, *_):
        pass


def serve_sink(address, port=8080):
    """Play a remote host, on a documentation address that the guest gives itself."""
    server = _sink(address, port)
    server.received = []
    return server


@cache
def _sink(address, port):
    sh("ip", "address", "replace", address, "dev", "lo")
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    server = type("Server", (ThreadingHTTPServer,), {"address_family": family})((address, port), _Sink)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
