"""The demo's own backend: ordinary HTTP endpoints that know nothing of Surerun, and count their calls."""

import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any


def time_disk_write(megabytes: int) -> dict[str, Any]:
    if not 1 <= megabytes <= 256:
        raise ValueError("megabytes must be from 1 to 256")
    data = os.urandom(1_000_000)
    with tempfile.TemporaryFile() as file:
        start = time.perf_counter()
        file.writelines([data] * megabytes)
        file.flush()
        os.fsync(file.fileno())
        return {"milliseconds": round((time.perf_counter() - start) * 1000)}


def factorize(number: int) -> dict[str, Any]:
    if not 2 <= number <= 10**14:
        raise ValueError("number must be from 2 to 10^14")
    factors, divisor = [], 2
    while divisor * divisor <= number:
        if number % divisor:
            divisor += 1
        else:
            factors.append(divisor)
            number //= divisor
    return {"prime_factors": [*factors, number]}


_TOOLS: dict[str, Callable[..., dict[str, Any]]] = {tool.__name__: tool for tool in (time_disk_write, factorize)}


class ToolServer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls: list[dict[str, Any]] = []
        self.while_in_flight: list[Callable[[], None]] = []
        """Each runs once, after the next call has done its work and before that call is answered."""


class _Handler(BaseHTTPRequestHandler):
    server: ToolServer

    def do_POST(self) -> None:
        call: dict[str, Any] = {"tool": self.path.removeprefix("/")}
        self.server.calls.append(call)
        try:
            call["arguments"] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, call["result"] = 200, _TOOLS[call["tool"]](**call["arguments"])
        except (ValueError, TypeError, KeyError) as error:
            status, call["result"] = 400, {"error": str(error)}
        with suppress(IndexError):
            self.server.while_in_flight.pop()()
        body = json.dumps(call["result"]).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The run's trace shows the calls."""


@contextmanager
def serve_tools() -> Iterator[ToolServer]:
    with ToolServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
