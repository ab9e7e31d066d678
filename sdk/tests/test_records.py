import copy
import inspect
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from surerun import AsyncClient, Client, Record, Run
from surerun.jsonform import from_json
from surerun.v1 import runs_pb2

SUCCEEDED = {
    "id": "run_1",
    "status": "succeeded",
    "output": {"total": 2**70},
    "usage": {"input_tokens": 3, "cost_usd": "0.000000001"},
    "created_at": "2027-01-02T03:04:05.000006Z",
}


def test_a_result_shows_plain_python_values():
    run = Run(from_json(SUCCEEDED, runs_pb2.Run))
    assert (run.status, run.output, run.error, run.ended) == ("succeeded", {"total": 2**70}, None, True)
    assert run.usage.cost_usd == Decimal("0.000000001")
    assert run.created_at == datetime(2027, 1, 2, 3, 4, 5, 6, UTC)
    assert run.to_json()["usage"]["cost_usd"] == "0.000000001"


def test_a_token_has_no_sequence_and_repeated_fields_are_lists():
    event = Record(runs_pb2.RunEvent(type="token", tool_calls=[{"name": "search"}]))
    assert event.sequence is None
    assert [call.name for call in event.tool_calls] == ["search"]


def test_a_result_can_be_printed_compared_and_copied():
    run = Run(runs_pb2.Run(id="run_1", error={"message": "no"}))
    assert repr(run) == "Run(id='run_1', error=Error(message='no'))"
    assert copy.deepcopy(run) == run
    assert "stop_reason" in dir(run)


def test_a_misspelt_field_is_an_error():
    with pytest.raises(AttributeError, match="Run has no field 'outptu'"):
        _ = Run(runs_pb2.Run()).outptu


def test_both_clients_have_the_same_methods():
    def methods(client):
        public = ((name, f) for name, f in inspect.getmembers(client) if not name.startswith("_"))
        return {name: inspect.signature(f).parameters for name, f in public}

    assert methods(Client) == methods(AsyncClient)
    assert inspect.signature(Client) == inspect.signature(AsyncClient)
