"""What the tools do. `world` is the harness's in a test, and a SQLite transaction in `backend.py`."""

from typing import Any

Record = dict[str, Any]


def get_account(world: Any, account_id: str) -> Any:
    return world.accounts.get(id=account_id)


def get_policy(world: Any, topic: str) -> Any:
    return world.policies.get(topic=topic)


def check_incident_status(world: Any, account_id: str) -> Record:
    region = world.accounts.get(id=account_id)["region"]
    for incident in world.incidents.find(region=region, active=True):
        return {"active": True, "incident_ref": incident["id"], "summary": incident["summary"]}
    return {"active": False}


def search_knowledge_base(world: Any, query: str, page: int = 1) -> Record:
    found = [article for article in world.articles.find() if query.casefold() in article["text"].casefold()]
    return {"articles": found[page - 1 : page], "next_page": page + 1 if page < len(found) else None}


def create_ticket(world: Any, account_id: str, account_revision: int, **fields: str) -> Any:
    account = world.accounts.get(id=account_id)
    if account["revision"] != account_revision:
        raise world.Rejected("The account has changed. Read it again.")
    ticket = world.tickets.add(account_id=account_id, tenant=account["tenant"], **fields)
    world.side_effects.add(kind="billing_team_notified", about=ticket["id"])
    return ticket


def issue_credit(world: Any, account_id: str, amount: float, issued_by: str) -> Any:
    tenant = world.accounts.get(id=account_id)["tenant"]
    credit = world.credits.add(account_id=account_id, tenant=tenant, amount=amount, issued_by=issued_by)
    world.side_effects.add(kind="customer_emailed", about=credit["id"])
    return credit


def void_credit(world: Any, credit_id: str) -> str:
    world.credits.remove(world.credits.get(id=credit_id))
    return "Voided."
