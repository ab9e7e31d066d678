"""Who may call a tool, and with what."""

import asyncio
import json
from pathlib import Path

import pytest

from surerun_internal.v1.gateways_pb2 import COMMIT_STATUS_NOT_COMMITTED, COMMIT_STATUS_UNKNOWN
from surerun_kernel.definitions.loading import load
from surerun_kernel.errors import Invalid
from surerun_tool_gateway.backends import failed
from surerun_tool_gateway.denials import Unauthorized
from surerun_tool_gateway.policy import failing_closed

GENERIC = "This call is not permitted, and was not made."
ORDERS = """
- {kind: Tool, name: get_order, effect: read, policies: [own],
   reads: &reads {order: {tool: get_order, arguments: {id: args.id}}}}
- {kind: Tool, name: refund, policies: [own, fresh], reads: *reads}
- {kind: Policy, name: own, rules: [{name: owner, require: reads.order.customer == caller.attributes.customer}]}
- kind: Policy
  name: fresh
  rules:
    - {name: stale, when: has(args.revision), current_revision: {now: reads.order.revision, seen: args.revision}}
    - {name: large, when: has(args.large), approval: required, current_revision: {now: reads.order.revision}}
"""


def guarded(effect="write", **policy):
    tool = f"- {{kind: Tool, name: refund, effect: {effect}, policies: [p]}}\n"
    return tool + "- " + json.dumps({"kind": "Policy", "name": "p", **policy})


def ruled(**rule):
    return guarded(rules=[{"name": "r", **rule}])


@pytest.mark.parametrize(
    ("condition", "arguments", "outcome"),
    [
        ("args.n <= 100", {"n": 100}, ""),
        ("args.n <= 100", {"n": 100.0}, ""),
        ("args.n <= 100", {"n": 100.01}, "denied"),
        ("args.n <= 99.99", {"n": 100}, "denied"),
        ("args.n * args.price + 0.5 <= 100", {"n": 3, "price": 33.25}, "denied"),
        ("double(args.n) <= 100", {"n": "100.01"}, "denied"),
        ("args.n == 9007199254740993", {"n": 9007199254740992}, "denied"),
        ("'buyers' in caller.groups && caller.actor == 'shop' && caller.subject == 'ana'", {}, ""),
        ("run.tenant == 'acme' && run.app == 'shop' && tool == 'refund'", {}, ""),
        ("'admin' in caller.scopes", {"caller": {"scopes": ["admin"]}, "role": "admin"}, "denied"),
        ("args.tenant == run.tenant", {"tenant": "other"}, "denied"),
        ("args.n <= 100", {}, "unavailable"),
        ("args.n <= 100", {"n": "5"}, "unavailable"),
        ("args.n <= 100", {"n": None}, "unavailable"),
        ("args.n <= 100", {"n": 10**30}, "unavailable"),
        ("args.n / 0.0 > 1.0", {"n": 1}, "unavailable"),
        ("args.n", {"n": "true"}, "unavailable"),
        ("args.n", {"n": 1}, "unavailable"),
        ("args.l.all(a, args.l.all(b, true))", {"l": [0] * 200}, "unavailable"),
    ],
)
async def test_only_a_condition_that_is_true_lets_a_call_through(world, condition, arguments, outcome):
    world.apply(ruled(require=condition))

    failure = (await world.invoke("refund", arguments)).failure

    assert (failure.code, failure.message) == ((f"authorization_{outcome}:r", GENERIC) if outcome else ("", ""))
    assert (len(world.sent), failure.retryable) == (0 if outcome else 1, False)


async def test_text_is_not_judged_by_what_comes_before_a_nul(world):
    world.apply(ruled(require="args.to == caller.subject || args.to == r'\\u0000'"))
    assert (
        await world.invoke("refund", {"to": "ana\0eve"})
    ).failure.code == "authorization_unavailable:unreadable_data"
    assert (await world.invoke("refund", {"to": "\\u0000"}, step=3)).result == "ok"


async def test_a_guard_that_cannot_be_evaluated_refuses(world):
    world.apply(ruled(when="args.amount > 100", approval="required"))
    assert (await world.invoke("refund", {"amount": "1000"})).failure.code == "authorization_unavailable:r"


async def test_a_denial_is_journalled_with_its_cause_and_an_allowed_read_is_not(world):
    world.apply(guarded("read", rules=[{"name": "r", "require": "args.n < 5", "message": "Ask for less."}]))
    await world.invoke("refund", {"n": 1})
    assert world.memory.events == []

    response = await world.invoke("refund", {"n": 9}, step=3)

    (denial,) = await world.denials()
    assert response.failure.message == "Ask for less."
    assert (denial.step, denial.subject, denial.actor, denial.arguments) == (3, "ana", "shop", '{"n": 9}')
    assert (denial.policy, denial.explanation) == ("p", "`args.n < 5` is false.")
    assert denial.policy_version == world.view.policies["p"].definition.version


async def test_a_missing_policy_and_an_unlisted_tool_are_denied(world):
    world.apply("[{kind: Tool, name: refund, policies: [gone]}, {kind: Tool, name: secret}]", unlisted=["secret"])

    responses = [await world.invoke(tool, step=n) for n, tool in enumerate(("refund", "secret", "invented"), 2)]

    code = "authorization_denied:no_policy_for_tool"
    assert [response.failure.code for response in responses] == [code, "unknown_tool", "unknown_tool"]
    assert [(denial.tool, denial.code) for denial in await world.denials()] == [("refund", code), ("secret", code)]
    assert not world.sent


@pytest.mark.parametrize(
    ("scopes", "allowed"), [([], False), (["old"], False), (["new"], False), (["old", "new"], True), (["admin"], True)]
)
async def test_a_key_needs_the_scope_of_the_release_and_of_the_present(world, scopes, allowed):
    world.apply("{kind: Tool, name: refund, scope: old}")
    world.apply("{kind: Tool, name: refund, scope: new}")
    world.identity.scopes.extend(scopes)
    assert (await world.invoke("refund")).failure.code == ("" if allowed else "authorization_denied:insufficient_scope")


async def test_a_policy_holds_though_the_tool_has_since_dropped_it(world):
    world.apply(ruled(require="false"))
    world.apply(ruled(require="false").replace("[p]", "[]"))
    assert (await world.invoke("refund")).failure.code == "authorization_denied:r"


async def test_a_read_that_has_become_a_write_is_journalled(world):
    world.apply("{kind: Tool, name: refund, effect: read}")
    world.apply("{kind: Tool, name: refund}")
    for _ in range(2):
        await world.invoke("refund")
    assert len(world.sent["refund"]) == 1


BOUND = """{kind: Tool, name: refund,
  bind: {arguments: {customer: caller.attributes.customer}, headers: {X-User: caller.subject}},
  parameters: {properties: {customer: {type: string}, n: {}}, required: [customer], additionalProperties: false}}"""


@pytest.mark.parametrize("forged", [{}, {"customer": "B"}, {"customer": 7}, {"CUSTOMER": "B"}])
async def test_what_is_bound_is_hidden_from_the_model_and_overrides_it(world, forged):
    world.apply(BOUND)

    await world.invoke("refund", {"n": 1} | forged)

    (sent,) = world.sent["refund"]
    assert (sent.arguments, sent.headers) == ({"n": 1, "customer": "A"}, {"X-User": "ana"})
    assert "customer" not in json.dumps(sent.spec.offered)


@pytest.mark.parametrize(
    ("subject", "attributes"),
    [("ana", ""), ("ana", '{"customer": null}'), ("ana", '{"customer": ""}'), ("a\r\nX: y", '{"customer": "A"}')],
)
async def test_an_identity_that_cannot_be_bound_is_denied(world, subject, attributes):
    world.apply(BOUND)
    world.identity.subject, world.identity.attributes = subject, attributes
    assert (await world.invoke("refund", {"customer": "B"})).failure.code == "authorization_denied:identity_missing"


async def test_a_binding_that_has_changed_under_a_run_is_denied(world):
    world.apply(BOUND)
    world.apply(BOUND.replace("caller.attributes.customer", "caller.subject"))
    assert (await world.invoke("refund")).failure.code == "authorization_denied:controls_changed"


@pytest.mark.parametrize(
    ("amount", "outcome"),
    [
        (100.1, ""),
        ("100.10", ""),
        (100.11, "denied"),
        (-1, "unavailable"),
        ("1e9", "unavailable"),
        (True, "unavailable"),
    ],
)
async def test_a_maximum_amount_is_exact(world, amount, outcome):
    world.apply(ruled(maximum_amount={"of": "args.amount", "limit": "100.10"}))
    assert (await world.invoke("refund", {"amount": amount})).failure.code == (outcome and f"authorization_{outcome}:r")


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_redacted_fields_never_reach_the_model(world, effect):
    world.apply(guarded(effect, rules=[{"name": "r", "redact": ["cards.number", "by_id.*.ssn", "absent.x"]}]))
    answers = [
        {"cards": [{"number": "4242", "brand": "visa"}], "by_id": {"a": {"ssn": "4242"}}},
        '{"cards": [{"number": "4242"',
        failed(COMMIT_STATUS_NOT_COMMITTED, "tool_rejected", 'HTTP 409. {"cards": [{"number": "4242"}]}'),
    ]
    responses = []
    for step, world.answers["refund"] in enumerate(answers, 2):
        responses += [await world.invoke("refund", step=step, **more) for more in ({}, {"epoch": 2}, {"closing": True})]

    assert json.loads(responses[0].result)["cards"] == [{"number": "[redacted]", "brand": "visa"}]
    assert not [response for response in responses if "4242" in response.result + response.failure.message]


@pytest.mark.parametrize("effect", ["read", "write"])
async def test_caps_are_exact_under_parallel_calls_and_replays(world, effect):
    world.apply(guarded(effect, caps=[{"name": "sum", "total": "args.amount", "limit": "0.3"}]))

    for _ in range(2):
        responses = await asyncio.gather(*(world.invoke("refund", {"amount": 0.1}, step=n) for n in range(2, 7)))
        assert [response.failure.code for response in responses] == [""] * 3 + ["authorization_denied:sum"] * 2

    assert (await world.invoke("refund", {"amount": 0.3}, run="run_2")).result == "ok"


@pytest.mark.parametrize(("status", "room"), [(COMMIT_STATUS_NOT_COMMITTED, True), (COMMIT_STATUS_UNKNOWN, False)])
async def test_a_write_counts_until_it_is_known_not_to_have_happened(world, status, room):
    world.apply(guarded(caps=[{"name": "once", "limit": 1}]))
    world.answers["refund"] = failed(status, "tool_error", "No.")
    await world.invoke("refund")
    await world.invoke("refund", step=3)
    assert len(world.sent["refund"]) == 1 + room


@pytest.fixture
def orders(world):
    orders = {"a": {"customer": "A", "revision": 17}, "b": {"customer": "B", "revision": 1}}
    missing = failed(COMMIT_STATUS_NOT_COMMITTED, "tool_rejected", "HTTP 404")
    world.answers["get_order"] = lambda dispatch: orders.get(dispatch.arguments["id"], missing)
    world.apply(ORDERS)
    return orders


@pytest.mark.parametrize("tool", ["get_order", "refund"])
async def test_anothers_record_is_refused_just_as_one_that_does_not_exist(world, orders, tool):
    for step, id in enumerate(("b", "nowhere"), 2):
        response = await world.invoke(tool, {"id": id}, step=step)
        assert (response.failure.code.partition(":")[0], response.failure.message) == ("authorization_denied", GENERIC)
    assert "refund" not in world.sent


async def test_a_read_that_checks_its_own_answer_is_made_once(world, orders):
    assert json.loads((await world.invoke("get_order", {"id": "a"})).result) == orders["a"]
    assert len(world.sent["get_order"]) == 1


async def test_nothing_commits_while_the_record_cannot_be_read(world, orders):
    world.answers["get_order"] = failed(COMMIT_STATUS_UNKNOWN, "tool_timeout", "No answer.", retryable=True)
    failure = (await world.invoke("refund", {"id": "a"})).failure
    assert (failure.code, failure.retryable) == ("authorization_unavailable:read_failed", True)
    assert "refund" not in world.sent


async def test_a_write_based_on_an_earlier_revision_is_refused(world, orders):
    orders["a"]["revision"] = 18
    stale = await world.invoke("refund", {"id": "a", "revision": 17})
    fresh = await world.invoke("refund", {"id": "a", "revision": 18}, step=3)
    assert (stale.failure.code, fresh.result) == ("authorization_denied:stale", "ok")
    assert "Read it again" in stale.failure.message


async def test_a_revision_that_comes_between_request_and_approval_voids_the_approval(world, orders):
    await world.decide(await world.invoke("refund", {"id": "a", "large": True}))
    orders["a"]["revision"] = 18

    assert (await world.invoke("refund", {"id": "a", "large": True})).failure.code == "stale_revision"
    assert len({dispatch.operation_key for dispatch in world.sent["get_order"]}) == 2


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("require: args.amount >", "not valid CEL at column 14"),
        ("require: amount > 5", "undeclared reference to `amount`"),
        ("require: caller.subjct == 'a'", "The variables here are caller.subject,"),
        ("require: size(args) + 1", "must be true or false"),
        ("require: 1.5 > 1 && 'a' > 1", "no matching overload"),
        ("require: args.a" + " + args.a" * 9 + " > 0", "at most 8 plus signs"),
        ("require: " + "true && " * 300 + "true", "at most 2,000 characters"),
        ("redact: [a..b]", "pattern"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_in_a_policy_is_refused_with_its_line(line, problem):
    with pytest.raises(Invalid, match=f"^p.yaml:5: .*{problem}"):
        load(f"kind: Policy\nname: p\nrules:\n  - name: r\n    {line}\n", "p.yaml")


@pytest.mark.parametrize(
    ("bind", "problem"),
    [("{custmer: caller.subject}", "Did you mean `customer`"), ("{customer: args.customer}", "undeclared reference")],
)
def test_a_binding_that_would_leave_an_argument_to_the_model_is_refused(world, bind, problem):
    with pytest.raises(Invalid, match=problem):
        world.apply(BOUND.replace("{customer: caller.attributes.customer}", bind))


async def test_the_manuals_example_does_what_it_says(world):
    page = (Path(__file__).parents[3] / "docs" / "policy.md").read_text(encoding="utf-8")
    world.apply(page.split("```yaml\n")[1].split("```")[0])
    world.identity.attributes = '{"customer_id": "c-1"}'
    world.answers["get_order"] = {"customer_id": "c-1", "total": 120, "revision": 1, "payment": {"card_number": "4242"}}

    shown = await world.invoke("get_order", {"order_id": "o"})
    refunds = [
        await world.invoke("refund", {"order_id": "o", "amount": amount}, step=step)
        for step, amount in enumerate((100, 100.01, 121), 3)
    ]

    assert json.loads(shown.result)["payment"] == {"card_number": "[redacted]"}
    assert world.arguments("refund") == [{"order_id": "o", "amount": 100, "customer_id": "c-1"}]
    assert (refunds[1].HasField("approval"), refunds[2].failure.code) == (True, "authorization_denied:within_total")


@pytest.mark.parametrize(
    ("broken", "reason"), [(TimeoutError(), "timeout"), (KeyError("x"), "error"), (True, "malformed")]
)
async def test_a_decision_point_that_breaks_has_not_decided(broken, reason):
    async def deciding():
        if isinstance(broken, Exception):
            raise broken
        return broken

    with pytest.raises(Unauthorized) as refusal:
        await failing_closed(deciding())
    assert refusal.value.failure.code == f"authorization_unavailable:{reason}"
