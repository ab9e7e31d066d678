"""Mode B, with the script's own server standing in for a hosted provider."""

import json
from contextlib import contextmanager
from decimal import Decimal

import pytest

from surerun_harness.live import CapReached, Live
from surerun_harness.scripted import Backends
from surerun_harness.serving import serve
from surerun_harness.trial import play
from surerun_kernel.errors import Invalid

NOWHERE = "http://127.0.0.1:9/v1"


@contextmanager
def hosted(shop, shop_with):
    with serve(shop.suite, shop.scenario()) as served:
        yield shop_with(app=(NOWHERE, json.loads(served.definitions)[0]["base_url"]))


def test_live_trials_ask_the_provider_afresh_and_count_what_they_spend(shop, shop_with):
    with hosted(shop, shop_with) as own, Live(own.suite) as live:
        records = [own.run(options={"agent": live}) for _ in range(2)]
    assert [(record.mode, record.agent, record.answer) for record in records] == [
        ("B", "model:small", shop.run().answer)
    ] * 2
    assert (live.spent.model_calls, live.spent.tokens, live.spent.cost_usd) == (10, 150, Decimal("0.0003"))
    assert records[0].duration_ms > 0


async def test_a_live_trial_runs_on_a_real_loop_too(shop, shop_with):
    with hosted(shop, shop_with) as own, Live(own.suite) as live:
        assert (await play(own.suite, own.scenario(), agent=live)).termination_reason == "completed"


@pytest.mark.parametrize(
    ("cap", "calls"), [({"max_model_calls": 2}, 2), ({"max_cost_usd": 0.001}, 0), ({"max_tokens": 9}, 0)]
)
def test_a_call_that_could_pass_a_cap_is_not_made(shop_with, cap, calls):
    with Backends() as backends:
        model = backends.model("Done.")
        own = shop_with(app=(NOWHERE, model.definition["base_url"]))
        with Live(own.suite, **cap) as live, pytest.raises(CapReached, match="Raise the cap"):
            own.run(["a", "b", "c"], options={"agent": live})
    assert len(model.requests) == calls


def test_the_key_comes_from_the_environment_and_stays_out_of_the_record(shop_with, monkeypatch):
    with Backends() as backends:
        model = backends.model("Done.")
        model.fail(503)
        own = shop_with(app=(f'"{NOWHERE}"', f'"{model.definition["base_url"]}", api_key_env: SHOP_KEY'))
        with pytest.raises(Invalid, match="Export it"):
            Live(own.suite)
        monkeypatch.setenv("SHOP_KEY", "sk-secret")
        with Live(own.suite) as live:
            record = own.run(options={"agent": live})
    assert [request.authorization for request in model.requests] == ["Bearer sk-secret"] * 2
    assert (record.answer, b"sk-secret" in record.to_json()) == ("Done.", False)
