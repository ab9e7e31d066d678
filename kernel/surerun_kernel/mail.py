"""Which tool events wake a run. One reaches its mailbox twice, from control and from the bus, and counts once."""

WAKING_OPERATIONS = frozenset({"approval.approved", "approval.denied", "effect.resolved"})


def mail_id(entity: str, revision: int) -> str:
    return f"{entity}@{revision}"
