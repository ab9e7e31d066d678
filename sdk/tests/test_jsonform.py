import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surerun.jsonform import DEEPEST, from_content, from_json, loads, to_content, to_json
from surerun.v1 import definitions_pb2, runs_pb2, tenants_pb2, usage_pb2
from surerun.v1.content_pb2 import Content
from surerun.v1.definitions_pb2 import ApplyRequest
from surerun.v1.runs_pb2 import GetRunRequest, ListRunsRequest, Run, RunEvent, SubmitRunRequest
from surerun.v1.tenants_pb2 import Key

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
    max_leaves=10,
)
MESSAGES = [
    getattr(module, name)
    for module in (definitions_pb2, runs_pb2, tenants_pb2, usage_pb2)
    for name in module.DESCRIPTOR.message_types_by_name
]


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


def test_a_message_becomes_plain_json():
    event = RunEvent(
        sequence=0,
        status="RUN_STATUS_RETRY_WAIT",
        occurred_at={"seconds": 1798761600, "nanos": 1000},
        content=Content(json='{"b": 1, "a": 2}'),
        tool_calls=[{"step": 2, "name": "look"}],
    )
    data = to_json(event)
    assert data["sequence"] == 0
    assert data["status"] == "retry_wait"
    assert data["occurred_at"] == "2027-01-01T00:00:00.000001Z"
    assert list(data["content"].items()) == [("b", 1), ("a", 2)]
    assert data["tool_calls"] == [{"step": 2, "name": "look", "arguments": ""}]
    assert from_json(data, RunEvent).occurred_at == event.occurred_at


def test_what_is_unset_is_null():
    data = to_json(RunEvent())
    assert [data[key] for key in ("sequence", "status", "occurred_at", "content", "usage")] == [None] * 5


def test_every_public_message_has_a_json_form():
    assert [from_json(to_json(message()), message) for message in MESSAGES] == [message() for message in MESSAGES]


def test_maps_go_both_ways():
    request = from_json({"secrets": {"A": "1"}}, ApplyRequest)
    assert to_json(request)["secrets"] == {"A": "1"}


@given(VALUES)
@settings(derandomize=True, database=None, deadline=None)
def test_content_gives_back_the_very_value(value):
    assert json.dumps(from_content(to_content(value))) == json.dumps(value)


def test_big_integers_stay_exact():
    assert to_json(from_json({"input": [10**40 + 1]}, SubmitRunRequest))["input"] == [10**40 + 1]


@pytest.mark.parametrize("value", ["", 0, False, [], {}])
def test_an_empty_input_is_still_an_input(value):
    assert to_json(from_json({"input": value}, SubmitRunRequest))["input"] == value


@given(st.sampled_from(MESSAGES), st.data())
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
def test_any_json_either_fits_or_is_refused_by_name(message, data):
    key = data.draw(st.sampled_from([*message.DESCRIPTOR.fields_by_name, "other"]))
    try:
        outcome = from_json({key: data.draw(VALUES)}, message)
    except ValueError as error:
        outcome = str(error)
    assert isinstance(outcome, message) or outcome.startswith(f"`{key}")


@pytest.mark.parametrize(
    ("message", "data", "complaint"),
    [
        (SubmitRunRequest, {"inptu": 1}, r"`inptu`: unknown key. Did you mean `input`\?"),
        (SubmitRunRequest, {"idempotencyKey": None}, "Did you mean `idempotency_key`"),
        (SubmitRunRequest, {"\x1b[2J": 1}, r"`\\x1b\[2J`: unknown key. The keys here are: app, input"),
        (SubmitRunRequest, [], "expected an object, and found a list"),
        (SubmitRunRequest, {"app": 7}, "`app`: expected text, and found a number"),
        (SubmitRunRequest, {"app": "\ud800"}, "`app`: .*surrogate"),
        (SubmitRunRequest, {"input": {"a": "\ud800"}}, "`input`: .*surrogate"),
        (SubmitRunRequest, {"input": [float("nan")]}, "`input`: .*NaN"),
        (SubmitRunRequest, {"input": {1, 2}}, "`input`: .*set"),
        (SubmitRunRequest, {"input": nested(DEEPEST + 1)}, "`input`: .*nest"),
        (SubmitRunRequest, {"input": nested(100_000)}, "`input`: .*nest"),
        (SubmitRunRequest, {"deadline": True}, "`deadline`: expected text"),
        (RunEvent, {"tool_calls": [{}, {"step": -1}]}, r"`tool_calls\[1\].step`: expected a whole number from 0"),
        (RunEvent, {"step": 1.5}, "`step`: expected a whole number"),
        (RunEvent, {"step": "1"}, "`step`: expected a whole number, and found text"),
        (Run, {"status": "suceeded"}, "Did you mean `succeeded`"),
        (Run, {"created_at": "today"}, "`created_at`: expected an RFC 3339 time"),
        (GetRunRequest, {"wait": 10**400}, "`wait`: .*finite"),
        (ApplyRequest, {"secrets": {"A": None}}, "`secrets.A`: expected text"),
    ],
)
def test_a_misfit_is_refused_with_its_path(message, data, complaint):
    with pytest.raises(ValueError, match=complaint):
        from_json(data, message)


def test_nesting_up_to_the_limit_is_kept():
    value = [nested(DEEPEST - 1), nested(DEEPEST - 1)]
    assert from_content(to_content(value)) == value


def test_a_deadline_may_be_a_number_of_seconds():
    assert from_json({"deadline": 30}, SubmitRunRequest).deadline == "30"


def test_text_from_a_url_is_read_by_the_type_of_its_field():
    request = from_json({}, ListRunsRequest, {"app": "12", "limit": "12", "status": "failed", "page_token": ""})
    assert request == ListRunsRequest(app="12", limit=12, status="RUN_STATUS_FAILED")
    assert from_json({}, Key, {"revoked": "True"}).revoked


@pytest.mark.parametrize("text", ["soon", "nan", "1e999", "null", "[1]"])
def test_text_that_is_no_number_is_refused(text):
    with pytest.raises(ValueError, match="`wait`: expected a number"):
        from_json({}, GetRunRequest, {"wait": text})


def test_a_field_cannot_have_two_values():
    with pytest.raises(ValueError, match="`id`: given twice"):
        from_json({"id": "a"}, GetRunRequest, {"id": "b"})


@pytest.mark.parametrize("text", ["NaN", "1e999", "{", "[" * 100_000, '"\\ud800"', "9" * 5000], ids=lambda t: t[:8])
def test_content_that_is_not_json_is_refused_but_can_still_be_shown(text):
    with pytest.raises(ValueError, match=r"finite|not valid JSON|nest|surrogate"):
        from_content(Content(json=text))
    assert to_json(Run(output=Content(json=text)))["output"] == text


def test_a_syntax_error_has_its_place():
    with pytest.raises(ValueError, match="line 2, column 6"):
        loads('{\n"a": }')
