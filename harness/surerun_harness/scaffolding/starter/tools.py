"""The real tools. `surerun tools serve tools.py` defines and serves them; the suite takes only their definitions."""

import surerun

REFUNDS: dict[str, dict[str, str]] = {}
"""Stands for your payment system."""


@surerun.tool(idempotent=True)
def refund_order(order_id: str, call: surerun.ToolCall) -> dict[str, str]:
    """Refund an order in full."""
    return REFUNDS.setdefault(call.idempotency_key, {"id": f"refunds-{len(REFUNDS) + 1}", "order_id": order_id})
