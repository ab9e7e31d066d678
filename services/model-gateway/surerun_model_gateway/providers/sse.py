"""Turns the bytes of a response into JSON values, wherever the network splits them."""

import json
from typing import Any

import orjson

_DONE = b"data: [DONE]\n\n"


def parse_json(data: bytes) -> Any:
    """Also takes broken UTF-8, raw control characters and lone surrogates, all of which models produce."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        return json.loads(data.decode(errors="replace"), strict=False)


def dump_json(value: object) -> bytes:
    """Takes whatever `parse_json` gives."""
    try:
        return orjson.dumps(value)
    except orjson.JSONEncodeError:
        return well_formed(json.dumps(value, ensure_ascii=False, separators=(",", ":"))).encode()


def well_formed(text: str) -> str:
    """Joins surrogate pairs that arrived apart, and replaces lone surrogates."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class Events:
    """The data of server-sent events. Raises `ValueError` on data that is not JSON."""

    __slots__ = ("_pending", "done")

    def __init__(self) -> None:
        self._pending = bytearray()
        self.done = False
        """`[DONE]` has arrived."""

    def feed(self, chunk: bytes) -> list[Any]:
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r", b"")
        pending = self._pending
        if pending or not chunk.endswith(b"\n\n"):
            searched = max(len(pending) - 1, 0)
            pending += chunk
            end = pending.rfind(b"\n\n", searched)
            if end < 0:
                return []
            chunk = bytes(pending[: end + 2])
            del pending[: end + 2]

        # Nearly always there is nothing but one-line events, which one call parses as an array.
        if chunk.startswith(b"data: {"):
            done = chunk.endswith(_DONE)
            array = chunk[6 : -len(_DONE) if done else -2].replace(b"\n\ndata: ", b",")
            try:
                values: list[Any] = orjson.loads(b"[%b]" % array)
            except orjson.JSONDecodeError:
                pass
            else:
                self.done = done
                return values
        return self._parse_each(chunk)

    def _parse_each(self, events: bytes) -> list[Any]:
        values = []
        for event in events.split(b"\n\n"):
            lines = event.split(b"\n")
            data = b"\n".join(line[5:] for line in lines if line.startswith(b"data:")).strip()
            if data == b"[DONE]":
                self.done = True
                break
            if b"event: error" in lines or b"event:error" in lines:
                value = parse_json(data) if data.startswith(b"{") else data.decode(errors="replace") or "unexplained"
                values.append(value if isinstance(value, dict) and "error" in value else {"error": value})
            elif data:
                values.append(parse_json(data))
        return values
