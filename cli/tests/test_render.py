import json
import unicodedata
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from surerun import Record
from surerun.jsonform import from_json
from surerun.v1.runs_pb2 import GetTraceResponse, RunEvent
from surerun_cli.render import LiveRun, print_trace, text
from surerun_cli.render.output import print_fields, print_table

HOSTILE = "[bold]\x1b]0;title\x07\x9b2J:smile:[/oops]"
SHOWN = r"[bold]\x1b]0;title\x07\x9b2J:smile:[/oops]"
START = "2027-01-02T03:04:05Z"


def show(*events):
    view = LiveRun()
    for event in events:
        view.show(Record(from_json({"step": 1, "attempt": 1, "epoch": 1, "occurred_at": START, **event}, RunEvent)))


def token(content, **more):
    return {"type": "token", "content": content, **more}


def trace(*spans):
    return Record(from_json({"spans": [{"started_at": START, **span} for span in spans]}, GetTraceResponse))


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.text(st.characters(max_codepoint=0xA0) | st.characters(exclude_categories=["Cs"])))
def test_no_control_character_reaches_the_terminal_and_json_loses_none(anything):
    for shown in (text.safe(anything), text.safe_json(anything)):
        assert not [c for c in shown if unicodedata.category(c) == "Cc" and c not in "\n\t"]
    assert json.loads(text.safe_json(anything)) == anything


@pytest.mark.parametrize(
    ("amount", "shown"), [("0", "$0.00"), ("1E-9", "$0.000000001"), ("1200.5", "$1,200.50"), ("0.0120", "$0.012")]
)
def test_money_is_exact(amount, shown):
    assert text.money(Decimal(amount)) == shown


@pytest.mark.parametrize(
    ("seconds", "shown"), [(0.0124, "12 ms"), (0.9999, "1.0 s"), (59.99, "1 min 0 s"), (7260, "2 h 1 min")]
)
def test_a_duration_takes_the_unit_that_suits_it(seconds, shown):
    assert text.duration(seconds) == shown


def test_an_answer_is_printed_once_however_much_of_it_came_as_tokens(capsys):
    for streamed in ([], [token("Hel")], [token("Hel"), token("lo.")]):
        show(
            *streamed, {"type": "model.completed", "content": "Hello."}, {"type": "run.succeeded", "content": "Hello."}
        )
        assert capsys.readouterr() == ("Hello.\n", "")


@pytest.mark.parametrize(
    "interruption",
    [
        [{"type": "model.failed", "error": {"code": "timeout", "message": "Silent."}}],
        [{"type": "run.claimed", "reason": "takeover"}],
        [token("Good", attempt=2)],
        [],
    ],
)
def test_text_of_an_attempt_that_did_not_finish_is_marked_as_superseded(capsys, interruption):
    show(token("Hel"), *interruption, {"type": "model.completed", "content": "Goodbye."})
    out, err = capsys.readouterr()
    assert out == "Hel\nGoodbye.\n"
    assert err.count("superseded") == 1


def test_tool_calls_and_their_results_stay_off_standard_output(capsys):
    show(
        {"type": "model.completed", "tool_calls": [{"name": "search", "arguments": '{"q":\n1}'}]},
        {"type": "tool.completed", "name": "search", "content": "x" * 1000},
    )
    assert capsys.readouterr() == ("", f'→ search {{"q": 1}}\n← search {"x" * 99}… (0 ms)\n')


def test_a_trace_is_a_tree_that_shows_retries_and_takeovers(capsys):
    usage = {"input_tokens": 1200, "output_tokens": 7, "cost_usd": "0.0012"}
    step = {"parent_id": "r", "kind": "model", "name": "fast", "step": 1}
    print_trace(
        trace(
            {"id": "r", "kind": "run", "name": "support", "status": "succeeded", "duration_ms": 4200, "usage": usage},
            {**step, "id": "a", "attempt": 1, "status": "error", "error": {"code": "timeout", "message": "Silent."}},
            {"id": "t", "parent_id": "r", "kind": "takeover", "duration_ms": 3000},
            {**step, "id": "b", "attempt": 2, "status": "ok", "duration_ms": 80, "usage": usage, "output": "Hi\nthere"},
        )
    )
    assert [line.rstrip() for line in capsys.readouterr().out.splitlines()] == [
        "run support succeeded                4.2 s  1,200 in, 7 out  $0.0012",
        "├── 1 model fast error      +0.00 s   0 ms",
        "│     ! Silent. (timeout)",
        "├── takeover                +0.00 s  3.0 s",
        "│     ! The worker was lost, and another went on from the last durable step.",
        "└── 1 model fast attempt 2  +0.00 s  80 ms  1,200 in, 7 out  $0.0012",
        "      ← Hi there",
    ]


def test_text_from_outside_is_never_markup_or_an_escape_sequence(capsys):
    error = {"code": "e", "message": HOSTILE}
    span = trace({"id": "r", "kind": "run", "name": HOSTILE, "input": HOSTILE, "error": error})
    print_trace(span)
    print_trace(span, full=True)
    print_table(["NAME"], [[HOSTILE]], empty="")
    print_fields({"Name": HOSTILE})
    show(token(HOSTILE), {"type": "tool.completed", "content": HOSTILE}, {"type": "tool.failed", "error": error})
    assert "".join(capsys.readouterr()).count(SHOWN) == 11


def test_a_narrow_terminal_does_not_cut_an_id(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    print_table(["ID", "APP"], [["run_" + "f" * 40, "support"]], empty="")
    assert f"run_{'f' * 40}  support" in capsys.readouterr().out


def test_a_typed_result_is_printed_once_unless_it_differs_from_what_the_model_wrote(capsys):
    result = {"type": "run.succeeded", "content": {"total": 5}}
    show({"type": "model.completed", "content": '{"total":5}'}, result)
    assert json.loads(capsys.readouterr().out) == {"total": 5}
    show({"type": "model.completed", "content": '{"total":50}'}, result)
    assert capsys.readouterr() == ('{"total":50}\n{\n  "total": 5\n}\n', "The result:\n")


@pytest.mark.parametrize(
    ("event", "remark"),
    [
        ({"type": "run.waiting", "status": "queued"}, ""),
        ({"type": "run.limited", "reason": "stall", "error": {"message": HOSTILE}}, f"! {SHOWN} The model must answer"),
        ({"type": "output.rejected", "error": {"message": "No total."}}, "! The answer above does not fit"),
        ({"type": "approval.requested", "name": "pay", "approval": "apr_1"}, "Step 1 asks for approval"),
        ({"type": "approval.decided", "reason": "denied"}, "Step 1 was denied."),
        ({"type": "compensation.started", "name": "refund", "content": {"undoes": 2}}, "→ refund undoes step 2"),
    ],
)
def test_limits_repairs_approvals_and_compensations_are_remarked_on(capsys, event, remark):
    show(event)
    out, err = capsys.readouterr()
    assert (out, bool(err), err[: len(remark)]) == ("", bool(remark), remark)
