"""Single values as text."""

from datetime import datetime
from decimal import Decimal
from typing import Any

from surerun import Record
from surerun.printable import safe as safe
from surerun.printable import safe_json as safe_json


def content(value: Any, indent: int | None = None) -> str:
    return value if isinstance(value, str) else safe_json(value, indent)


def excerpt(value: Any, length: int = 100) -> str:
    """The start of text or a JSON value, on one line."""
    line = " ".join(content(value).split(maxsplit=length))
    return line if len(line) <= length else f"{line[: length - 1]}…"


def money(amount: Decimal) -> str:
    """Exact, since one model call often costs less than a hundredth of a cent."""
    whole, _, fraction = f"{amount:,f}".partition(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 59.95:
        return f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def moment(time: datetime | None) -> str:
    """In the user's time zone."""
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}" if time else ""


def tokens(usage: Record | None) -> str:
    return f"{usage.input_tokens:,} in, {usage.output_tokens:,} out" if usage else ""


def cost(usage: Record | None) -> str:
    if usage is None:
        return ""
    return money(usage.cost_usd) + (f" + up to {money(usage.pending_usd)} pending" if usage.pending_usd else "")


def problem(error: Record | None) -> str:
    return f"{error.message} ({error.code})" if error else ""
