"""The billing backend: `billing.py` on SQLite, over HTTP on loopback.

SUPPORT_TOKEN=... python backend.py DATABASE [PORT]
"""

import hmac
import json
import os
import sqlite3
import sys
from pathlib import Path
from typing import Any

import billing
from aiohttp import web

_WRITES = ("create_ticket", "issue_credit", "void_credit")
_READS = ("get_account", "get_policy", "check_incident_status", "search_knowledge_base")
_SCHEMA = """
CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY AUTOINCREMENT, collection TEXT, body TEXT);
CREATE TABLE IF NOT EXISTS answers (tool TEXT, key TEXT, arguments TEXT, result TEXT, PRIMARY KEY (tool, key));
"""


class Rejected(Exception):
    """Nothing commits, and the agent is told the message."""


class Table:
    def __init__(self, database: sqlite3.Connection, name: str) -> None:
        self._database, self._name = database, name

    def find(self, **where: Any) -> list[billing.Record]:
        rows = self._database.execute("SELECT body FROM records WHERE collection = ? ORDER BY number", [self._name])
        return [record for (body,) in rows if where.items() <= (record := json.loads(body)).items()]

    def get(self, **where: Any) -> billing.Record:
        if not (found := self.find(**where)):
            raise Rejected(f"Nothing in {self._name} has {where}.")
        return found[0]

    def add(self, **fields: Any) -> billing.Record:
        number = self._database.execute("INSERT INTO records (collection) VALUES (?)", [self._name]).lastrowid
        record = {"id": f"{self._name}-{number}", **fields}
        self._database.execute("UPDATE records SET body = ? WHERE number = ?", [json.dumps(record), number])
        return record

    def remove(self, record: billing.Record) -> None:
        self._database.execute(
            "DELETE FROM records WHERE collection = ? AND body = ?", [self._name, json.dumps(record)]
        )


class Store:
    Rejected = Rejected

    def __init__(self, path: str) -> None:
        self._database = sqlite3.connect(path)
        self._database.executescript(_SCHEMA)
        with self._database:
            for file in (Path(__file__).parent / "data").glob("*.jsonl") if not self.accounts.find() else ():
                for line in file.read_text().splitlines():
                    getattr(self, file.stem).add(**json.loads(line))

    def __getattr__(self, name: str) -> Table:
        return Table(self._database, name)

    def call(self, tool: str, key: str, arguments: billing.Record) -> str:
        """A write and its key commit together, so a repeated key gets the first answer and does nothing."""
        asked = json.dumps(arguments, sort_keys=True)
        with self._database as database:
            query = "SELECT arguments, result FROM answers WHERE tool = ? AND key = ?"
            if earlier := database.execute(query, [tool, key]).fetchone():
                if earlier[0] != asked:
                    raise Rejected("This idempotency key was used with other arguments.")
                return str(earlier[1])
            result = json.dumps(getattr(billing, tool)(self, **arguments))
            if key and tool in _WRITES:
                database.execute("INSERT INTO answers VALUES (?, ?, ?, ?)", [tool, key, asked, result])
            return result


def application(store: Store, token: str) -> web.Application:
    async def answer(request: web.Request) -> web.Response:
        shown = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(shown, f"Bearer {token}".encode()):
            raise web.HTTPUnauthorized
        try:
            result = store.call(request.path[1:], request.headers.get("Idempotency-Key", ""), await request.json())
        except Rejected as rejection:
            raise web.HTTPUnprocessableEntity(text=str(rejection)) from None
        return web.json_response(text=result)

    served = web.Application()
    served.add_routes(web.post(f"/{tool}", answer) for tool in _READS + _WRITES)
    return served


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or not os.environ.get("SUPPORT_TOKEN"):
        sys.exit(__doc__)
    port = int(sys.argv[2]) if sys.argv[2:] else 8740
    web.run_app(application(Store(sys.argv[1]), os.environ["SUPPORT_TOKEN"]), host="127.0.0.1", port=port)
