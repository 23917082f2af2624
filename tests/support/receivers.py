"""The far end of a page: a webhook, and stand-ins that hold the hosted services' limits."""

import json
import re
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.tools import wait_for


@dataclass
class Post:
    headers: dict[str, str]
    body: bytes
    at: float
    status: int = 0

    @property
    def json(self):
        return json.loads(self.body)


class _Listener(ThreadingHTTPServer):
    def handle_error(self, *_):
        """Tests kill servers in mid-request."""


class Inbox:
    """Takes every post. Assign ``answer`` for another status, headers and body."""

    def __init__(self, port=0):
        self.attempts = []
        inbox = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            wbufsize = -1

            def do_POST(self):
                length = int(self.headers["Content-Length"])
                body = self.rfile.read(length)
                if len(body) < length:
                    return
                headers = {name.lower(): value for name, value in self.headers.items()}
                post = Post(headers, body, time.monotonic())
                inbox.attempts.append(post)
                post.status, more, text = inbox.answer(post)
                self.send_response(post.status)
                for name, value in (more | {"Content-Length": len(text)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        self._listener = _Listener(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self._listener.server_port}/secret-path"

    def __enter__(self):
        threading.Thread(target=self._listener.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()

    def answer(self, post):
        return 200, {}, "ok"

    @property
    def taken(self):
        return [post for post in self.attempts if 200 <= post.status < 300]

    def about(self, job_id):
        return [post for post in self.taken if post.json["job"]["id"] == job_id]

    def events(self, job_id):
        """As a receiver that knows ``webhook-id`` sees them: each once."""
        once = {post.headers["webhook-id"]: post.json["event"] for post in self.about(job_id)}
        return list(once.values())

    def await_event(self, job_id, event):
        def found():
            return next((post for post in self.about(job_id) if post.json["event"] == event), None)

        return wait_for(found, f"{event} of {job_id}")

    def await_count(self, count):
        def statuses():
            return f"{count} posts, after {[post.status for post in self.attempts]}"

        wait_for(lambda: len(self.taken) >= count, statuses)
        return [post.json for post in self.taken]


class Slack(Inbox):
    def answer(self, post):
        if self.taken and post.at - self.taken[-1].at < 1:
            return 429, {"Retry-After": 1}, "rate_limited"
        message = post.json
        limits = [(message["text"], 40_000)]
        for block in message["blocks"]:
            if "text" in block:
                limits.append((block["text"]["text"], 150 if block["type"] == "header" else 3000))
            limits += [(field["text"], 2000) for field in block.get("fields", [])]
        is_valid = (
            len(message["blocks"]) <= 50
            and all(len(block.get("fields", [])) <= 10 for block in message["blocks"])
            and all(0 < len(text) <= limit for text, limit in limits)
        )
        return (200, {}, "ok") if is_valid else (400, {}, "invalid_payload")


class PagerDuty(Inbox):
    ROUTING_KEY = "0123456789abcdef0123456789abcdef"

    def __init__(self):
        super().__init__()
        self.alerts = {}

    def answer(self, post):
        event = post.json
        if sum(post.at - other.at < 60 for other in self.taken) >= 120:
            return 429, {}, ""
        action, key, payload = event["event_action"], event["dedup_key"], event.get("payload", {})
        is_valid = (
            len(post.body) <= 512_000
            and event["routing_key"] == self.ROUTING_KEY
            and len(key) <= 255
            and action in ("trigger", "acknowledge", "resolve")
        )
        if action == "trigger":
            is_valid &= bool(payload["source"]) and 0 < len(payload["summary"]) <= 1024
            is_valid &= bool(re.fullmatch("critical|error|warning|info", payload["severity"]))
        if not is_valid:
            return 400, {}, '{"status": "invalid event"}'
        if action == "trigger" or key in self.alerts:
            self.alerts[key] = action
        return 202, {}, '{"status": "success"}'
