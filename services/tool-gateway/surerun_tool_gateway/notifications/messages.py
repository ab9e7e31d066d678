"""Which events are told, and what the request that tells one holds. Nothing here does I/O."""

import base64
import hashlib
import hmac
import html
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import orjson

from surerun_kernel.clock import SECOND
from surerun_kernel.definitions.notify import QUOTED_VALUES, Notify, map_texts, names_in, signing_key
from surerun_kernel.events.avro import Envelope
from surerun_kernel.statuses import ENDED, WAITING_ON_A_PERSON

_OPERATIONS = frozenset({"run.waiting", *(f"run.{status}" for status in ENDED)})
_STATUSES = ENDED | WAITING_ON_A_PERSON
_SUMMARIES = {
    "succeeded": "Run {run} of {app} succeeded.",
    "failed": "Run {run} of {app} failed ({code}).",
    "cancelled": "Run {run} of {app} was cancelled ({code}).",
    "approval_wait": "Run {run} of {app} is waiting for an approval.",
    "needs_attention": "Run {run} of {app} needs attention: the outcome of a write is unknown.",
}


class Message(NamedTuple):
    id: str
    facts: dict[str, Any]


def occasions(envelopes: list[Envelope]) -> list[Envelope]:
    return [e for e in envelopes if e["operation"] in _OPERATIONS and e["payload"]["status"] in _STATUSES]


def message_of(envelope: Envelope) -> Message:
    """A run may park many times on one wait, and each time it names the same step and attempt."""
    tenant, run, payload = envelope["tenant_id"], envelope["entity_key"], envelope["payload"]
    name = orjson.dumps([tenant, run, payload["status"], payload["step"], payload["attempt"]])
    facts = {
        "tenant": tenant,
        "run": run,
        **{key: payload[key] for key in ("app", "release", "status", "step", "code")},
        "cost_usd": payload["total_cost_usd"],
        "time": datetime.fromtimestamp(envelope["occurred_at"] / SECOND, UTC).isoformat(),
    }
    return Message(f"msg_{hashlib.sha256(name).hexdigest()[:32]}", facts)


def quotes_the_run(notify: Notify, facts: Mapping[str, Any]) -> bool:
    template = notify.text if notify.body is None else notify.body
    return facts["status"] in ENDED and not QUOTED_VALUES.isdisjoint(names_in(template))


def render(notify: Notify, facts: Mapping[str, Any], output: str = "", error: str = "") -> bytes:
    values = {**facts, "summary": _SUMMARIES[facts["status"]].format_map(facts), "output": output, "error": error}
    if notify.escape == "slack":  # its markup has just three control characters: & < >
        values = {name: html.escape(str(value), quote=False) for name, value in values.items()}
    if notify.body is not None:
        return orjson.dumps(map_texts(notify.body, lambda text: text.substitute(values)))
    return orjson.dumps(
        {
            "type": f"run.{facts['status']}",
            "timestamp": facts["time"],
            "data": facts,
            "text": map_texts(notify.text, lambda text: text.substitute(values)),
            # Or Slack would link, and fetch, an address that a model wrote.
            "parse": "none",
            "unfurl_links": False,
            "unfurl_media": False,
        }
    )


def headers(id: str, body: bytes, secret: str | None, seconds: int) -> dict[str, str]:
    """As Standard Webhooks has them."""
    fields = {"Content-Type": "application/json", "webhook-id": id, "webhook-timestamp": str(seconds)}
    if secret:
        signature = hmac.digest(signing_key(secret), f"{id}.{seconds}.".encode() + body, hashlib.sha256)
        fields["webhook-signature"] = f"v1,{base64.b64encode(signature).decode()}"
    return fields
