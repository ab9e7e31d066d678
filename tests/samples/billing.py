import surerun


@surerun.tool(bind={"arguments": {"customer": "caller.subject"}})
def credit(customer: str, cents: int, call: surerun.ToolCall) -> dict:
    """Credit the customer's account."""
    if cents > 500:
        raise surerun.ToolError("At most 500 cents.")
    if cents == 13:
        raise ConnectionError
    return {"customer": customer, "cents": cents, "key": call.idempotency_key}
