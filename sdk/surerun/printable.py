"""Text from users, models and tools, made fit to show."""

import json
import re
from typing import Any

# Controls other than tab and newline, and the marks that reorder the text around them.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def safe(text: str) -> str:
    """Spells out whatever a terminal would act on. It works piece by piece, so it also suits a stream."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


def safe_json(value: Any, indent: int | None = None) -> str:
    """JSON that parses back to `value` exactly, and that a terminal will not act on."""
    return _ACTIVE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False, indent=indent))
