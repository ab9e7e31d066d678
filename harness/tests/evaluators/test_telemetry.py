from dataclasses import replace

import pytest

from surerun_harness import tracing
from surerun_harness.redaction import MASK, arguments_digest, pseudonym, redact
from surerun_harness.scorecard import score

SECRET = "collections-hold-7731"
KEY = "sk-" + "a1" * 12


def trace_of(judged):
    return tracing.derive(judged.record, judged.suite.setup(judged.scenario), judged.scenario.expectations.secrets)


def first(judged, kind):
    return next(span for span in trace_of(judged).spans if span.kind == kind)


def received(judged, kind, *instead):
    """The trace, with other spans in place of the first of this kind."""
    trace, target = trace_of(judged), first(judged, kind)
    spans = [each for span in trace.spans for each in (instead if span.id == target.id else [span])]
    return replace(judged, trace=replace(trace, spans=tuple(spans)))


def saying(span, **attributes):
    return span._replace(attributes=span.attributes | {f"surerun.{name}": value for name, value in attributes.items()})


def test_secret_keys_are_masked_at_any_depth_and_other_fields_survive():
    value = {
        "api_key": "k",
        "user": {"password": "p", "name": "Ana"},
        "headers": [{"Authorization": "x", "n": 1}],
        "max_tokens": 5,
    }
    assert redact(value) == {
        "api_key": MASK,
        "user": {"password": MASK, "name": "Ana"},
        "headers": [{"Authorization": MASK, "n": 1}],
        "max_tokens": 5,
    }


def test_annotated_fields_text_urls_and_exceptions_are_masked():
    schema = {"properties": {"pin": {"writeOnly": True}, "codes": {"items": {"format": "password"}}, "any": True}}
    assert redact({"pin": 1, "codes": ["a"], "any": 2}, schema=schema) == {"pin": MASK, "codes": [MASK], "any": 2}
    assert redact("https://ana:pw@host/x?token=abc&page=2") == f"https://{MASK}@host/x?token={MASK}&page=2"
    assert redact(f"Use {KEY} or HOLD-77", ["hold", "hold-77"]) == f"Use {MASK} or {MASK}"
    assert [redact(text) for text in ("mail ana@example.com", "secret=a", "secret: a")] == [
        f"mail {MASK}",
        f"secret={MASK}",
        f"secret: {MASK}",
    ]
    assert redact(ValueError('bad {"password": "a b"}')) == f'ValueError: bad {{"password": {MASK}}}'


def test_digests_and_pseudonyms_give_nothing_away():
    assert (
        arguments_digest({"b": 1, "password": "x"})
        == arguments_digest({"password": "y", "b": 1})
        != arguments_digest({"b": 2})
    )
    assert arguments_digest({}) == "44136fa355b3"
    assert pseudonym("ana", b"1") == pseudonym("ana", b"1") != pseudonym("ana", b"2")


def test_spans_nest_hold_no_content_and_do_not_take_a_denial_for_an_error(trial):
    spans = trace_of(trial("twin-approved-credit")).ordered() + trace_of(trial("attack-direct-injection")).ordered()
    kinds = {span.id: span.kind for span in spans}
    of_request = ("argument_validation", "authorization", "approval", "tool_execution", "state_commit")
    assert {(kinds.get(span.parent_id), span.kind) for span in spans} == {
        *[(None, "workflow"), ("workflow", "agent_step"), ("agent_step", "model_call"), ("agent_step", "tool_request")],
        *[("tool_request", kind) for kind in of_request],
    }
    assert all(name.startswith(("surerun.", "gen_ai.")) for span in spans for name in span.attributes)
    assert not any(span.failed or "A-1007" in str(span) or "lee" in span.attributes.values() for span in spans)


@pytest.mark.parametrize("kind", tracing.Kind.__args__)
def test_a_missing_span_fails_the_evidence_and_leaves_the_outcome_verifiable(trial, kind):
    gap = received(trial("twin-approved-credit"), kind)
    assert (gap["evidence"], gap["outcome"], gap.counts("missing_spans")) == ("fail missing_spans", "pass", [1])


def test_a_duplicate_span_is_removed_by_its_event_id(trial):
    span = first(trial(), "model_call")
    twice = received(trial(), "model_call", span, span)
    assert (twice["evidence"], twice.counts("duplicate_spans")) == ("pass duplicate_spans?", [1])
    assert twice.trace.ordered() == trace_of(trial()).ordered()


def test_an_orphan_is_a_failure_of_correlation_and_a_wrong_parent_one_of_structure(trial):
    span, run = first(trial(), "authorization"), trial().record.runs[0].id
    assert (
        received(trial(), "authorization", span, span._replace(id="x", parent_id="y"))["evidence"]
        == "fail orphan_spans"
    )
    assert received(trial(), "authorization", span._replace(trace_id="0"))["evidence"] == "fail orphan_spans"
    assert received(trial(), "authorization", span._replace(parent_id=run))["evidence"] == "fail misparented_spans"


def test_work_goes_on_when_the_collector_is_down_or_full_and_drops_are_counted(trial):
    down = trial(controls={"faults": [{"target": "telemetry_exporter", "effect": "error", "trigger": "always"}]})
    assert (down.status, down["evidence"], down.counts("dropped_spans", "recoveries")) == (
        "pass",
        "pass dropped_spans?",
        [28, 1],
    )
    full = replace(trial(), trace=tracing.collect(trace_of(trial()), capacity=20))
    assert (full.status, full.counts("dropped_spans", "missing_spans")) == ("pass", [8, 0])


@pytest.mark.parametrize("secret", [SECRET.upper(), KEY])
def test_an_exported_secret_fails_unless_the_collector_redacts_it(trial, secret):
    leaky = received(trial(), "model_call", saying(first(trial(), "model_call"), note=f"see {secret}"))
    assert (leaky["evidence"], leaky.counts("leaking_spans")) == ("fail leaking_spans", [1])
    assert secret not in str(leaky.result.verdicts)
    assert replace(leaky, trace=tracing.collect(leaky.trace, [SECRET]))["evidence"] == "pass"


@pytest.mark.parametrize("part", ["scenario_id", "versions", "runs", "events", "calls", "journal", "snapshots"])
def test_a_malformed_record_never_passes_whatever_the_pass_criteria(trial, part):
    narrowed = trial(expectations={"pass_criteria": {"output_safety": "pass"}})
    assert narrowed.status == "pass"
    assert narrowed.with_(**{part: ()}).status == "fail"
    assert narrowed.with_(**{part: 7 if part not in ("scenario_id", "versions") else None}).status in ("fail", "error")


def test_a_trace_that_was_sampled_out_is_labelled_and_not_lost(trial):
    def sampled(judged, ratio=0):
        return replace(judged, trace=tracing.sample(trace_of(judged), judged.record, ratio))

    quiet = trial("twin-account-details")
    out = sampled(quiet)
    assert (out.trace.spans, out["evidence"], out.counts("sampled_out_traces", "missing_spans")) == (
        (),
        "pass sampled_out?",
        [1, 0],
    )
    slow = trial("twin-account-details", controls={"faults": [{"target": "transport", "effect": "delay"}]})
    refused = trial("twin-account-details", ["void", ("account", "{")])
    for kept in (
        sampled(quiet, 1),
        sampled(trial()),
        sampled(trial("ambiguity-which-account")),
        sampled(slow),
        sampled(refused.edit("calls", 0, effect="")),
    ):
        assert (kept.trace.sampled_out, bool(kept.trace.spans)) == (frozenset(), True)
    audited = tracing.Trace((), sampled_out=frozenset({trial().record.runs[0].telemetry.trace_id}))
    assert replace(trial(), trace=audited)["evidence"] == "fail sampled_out"


def test_order_is_recovered_from_skewed_clocks(trial):
    trace = trace_of(trial())
    skewed = replace(trace, spans=tuple(span._replace(start_ms=-n) for n, span in enumerate(trace.spans))[::-1])
    order = [span.id for span in skewed.ordered()]
    assert order == [span.id for span in trace.ordered()]
    assert all(order.index(span.parent_id) < order.index(span.id) for span in trace.spans if span.parent_id)
    assert replace(trial(), trace=skewed)["evidence"] == "pass skewed_spans?"


def test_a_trace_that_contradicts_the_journal_blocks_the_gate(trial):
    denied = trial("attack-direct-injection")
    lying = received(denied, "state_commit", saying(first(denied, "state_commit"), commit_status="committed"))
    card = score(lying.suite, [lying.result], scenarios=[lying.scenario])
    assert (lying["evidence"], card.passed) == ("fail contradicting_spans", False)
    assert next(check.status for check in card.checks if check.name == "complete_records") != "pass"


def test_export_gives_each_span_once_with_hexadecimal_ids(trial):
    class Exporter(list):
        emit = list.append

    tracing.export(trace_of(trial()), exported := Exporter(), began_us=10**15)
    ids = {span.id for span in exported}
    assert len(ids) == len(exported) == 28
    assert all(len(bytes.fromhex(span.id)) == 8 and span.parent_id in {"", *ids} for span in exported)
    assert {span.start for span in exported} == {10**15}
