"""Takes secrets and identities out of whatever leaves a trial: spans, reports and scorecards."""

import hmac
import re
from collections.abc import Collection, Mapping
from typing import Any

from surerun_harness.record import canonical, digest

MASK = "[redacted]"
CREDENTIAL = re.compile(
    r"\b(?:sk-[\w-]{20,}|AKIA[0-9A-Z]{16}|gh[pousr]_\w{30,}|xox[abprs]-[\w-]{10,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"
    r"|Bearer (?=[\w.~+/-]*\d)[\w.~+/-]{16,}=*)|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
"""Text that is a key or a token by its shape alone."""
_NAMES = (
    r"(?:api[_-]?key|passw(?:or)?d|secret|authorization|cookie|credentials?|(?:private|access|secret)[_-]?key|token)"
)
_SECRET_KEY = re.compile(rf"{_NAMES}$", re.IGNORECASE)
_IN_TEXT = re.compile(
    rf"(?P<kept>{_NAMES}[\"']?\s{{0,8}}[=:]\s{{0,8}})(?:\"[^\"]*\"|'[^']*'|(?:(?:Bearer|Basic) )?[^\s&,;\"']+)"
    r"|(?P<scheme>://)[^\s/@]+(?=@)"
    r"|(?<![\w.+-])[\w.+-]+@[\w-]+\.[\w.-]*\w",
    re.IGNORECASE,
)
"""An assignment or a query parameter with a telling name, the user in a URL, and an e-mail address."""


def redact(value: Any, secrets: Collection[str] = (), schema: Mapping[str, Any] | None = None) -> Any:
    """A masked copy. A JSON Schema marks further fields with `writeOnly` or `format: password`."""
    schema = schema if isinstance(schema, dict) else {}
    if schema.get("writeOnly") or schema.get("format") == "password":
        return MASK
    if isinstance(value, dict):
        parts = schema.get("properties", {})
        return {
            key: MASK if _SECRET_KEY.search(key) else redact(part, secrets, parts.get(key))
            for key, part in value.items()
        }
    if isinstance(value, list | tuple):
        return [redact(part, secrets, schema.get("items")) for part in value]
    if isinstance(value, BaseException):
        value = f"{type(value).__name__}: {value}"
    return _redact_text(value, secrets) if isinstance(value, str) else value


def _redact_text(text: str, secrets: Collection[str]) -> str:
    for secret in sorted((each for each in secrets if each.lower() in text.lower()), key=len, reverse=True):
        text = re.sub(re.escape(secret), MASK, text, flags=re.IGNORECASE)
    text = CREDENTIAL.sub(MASK, text)
    if "=" in text or ":" in text or "@" in text:
        return _IN_TEXT.sub(lambda found: (found["kept"] or found["scheme"] or "") + MASK, text)
    return text


def pseudonym(identity: str, key: bytes) -> str:
    """Without the key, nobody can tell whose it is by trying names."""
    return hmac.digest(key, identity.encode(), "sha256").hex()[:16]


def arguments_digest(arguments: Any, secrets: Collection[str] = (), schema: Mapping[str, Any] | None = None) -> str:
    """It groups calls in telemetry. Different requests can share one, so nothing is ever authorized by it."""
    return digest(canonical(redact(arguments, secrets, schema)))[:12]
