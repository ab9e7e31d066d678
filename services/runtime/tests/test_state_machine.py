"""The loop under every kind of luck. `conftest.py` checks each request, and that a replay gives the live state."""

import json
import random
from collections import Counter

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from surerun_kernel.statuses import ENDED
from surerun_runtime.facts import Mail

FEATURES = {"approval": "required", "output_schema": {"type": "object"}, "memory": "read", "context_tokens": 1500}
LIMITS = [{"steps": 14}, {"steps": 9}, {"steps": 4}, {"steps": 14, "tool_calls": 3}, {"steps": 14, "tokens": 450}]
NUMBERS = st.integers(0, 11)
TOOLS = ["look", "look", "pay", "pay", "pay", "wire", "peek", "made up"]


class Runs(RuleBasedStateMachine):
    def __init__(self, simulation, seen):
        super().__init__()
        self.sim, self.seen = simulation, seen
        self.sim.model, self.sim.tool = self._model, self._tool

    def _model(self, asked):
        luck = self.luck.random()
        if luck < 0.15:
            code = self.luck.choice(["rate_limited", "rate_limited", "context_too_long", "refused"])
            return {"code": code, "retryable": code == "rate_limited"}
        if luck < (0.3 if asked.offer_tools else 0.85):
            return self.luck.choice(["{}", "Done."])
        arguments = [{"n": 1}, {"n": 2}, {"n": asked.step}, '{"n": ']
        return [(self.luck.choice(TOOLS), self.luck.choice(arguments)) for _ in range(self.luck.randint(1, 3))]

    def _tool(self, request):
        return self.luck.choice(["ok", "ok", "ok", "x" * 900, "retry", "refuse", "unknown"])

    def _pick(self, things, number):
        return list(things)[number % len(things)]

    @initialize(seed=st.integers(0, 2**32))
    def begin(self, seed):
        luck = self.luck = random.Random(seed)
        self.app = {name: value for name, value in FEATURES.items() if luck.random() < 0.4}
        self.app["limits"] = luck.choice(LIMITS) | {"attempts": luck.randint(1, 3)}
        self.sim.submit(thread="t", deadline=luck.choice([0, 0, 0, 5, 100_000]), **self.app)

    def _go_on(self, gates):
        """Each rule first lets a few awaits end, in any order, so that it strikes at any of them."""
        for _ in range(gates):
            how = "outage" if self.luck.random() < 0.03 else "well"
            if not self.sim.let_through(self.luck.randrange(9), how, turns=self.luck.choice([1, 2, 3, 8])):
                self.sim.sleep(0.5)

    @rule(gates=st.integers(10, 40))
    def things_go_on(self, gates):
        self._go_on(gates)

    @rule(gates=NUMBERS, seconds=st.sampled_from([1, 30, 90_000]))
    def time_passes(self, gates, seconds):
        self._go_on(gates)
        self.sim.sleep(seconds)

    @rule(number=NUMBERS, yes=st.sampled_from([True, True, False]), at_once=st.booleans())
    def a_person_answers_as_soon_as_asked(self, number, yes, at_once):
        for _ in range(20):
            if questions := self.sim.questions():
                self.sim.answer(*self._pick(questions, number), yes, deliver=at_once)
                return
            self._go_on(1)

    @precondition(lambda self: self.sim.undelivered)
    @rule(gates=NUMBERS, number=NUMBERS, again=st.booleans())
    def late_mail_arrives(self, gates, number, again):
        self._go_on(gates)
        self.sim.post(*(letter := self._pick(self.sim.undelivered, number)))
        if not again:
            self.sim.undelivered.remove(letter)

    @rule(gates=NUMBERS, number=NUMBERS, step=NUMBERS, kind=st.sampled_from(["approval.approved", "effect.resolved"]))
    def mail_about_nothing_arrives(self, gates, number, step, kind):
        self._go_on(gates)
        self.sim.post(self._pick(self.sim.store.rows, number), f"stray {step}", Mail(kind, step))

    @precondition(lambda self: self.sim.operations)
    @rule(gates=NUMBERS, number=NUMBERS)
    def a_run_is_cancelled(self, gates, number):
        self._go_on(gates)
        self.sim.cancel(self._pick(self.sim.store.rows, number))

    @rule(gates=NUMBERS, number=NUMBERS, how=st.sampled_from(["dies", "pauses", "drains"]))
    def a_worker_goes(self, gates, number, how):
        self._go_on(gates)
        if self.sim.workers:
            key = self._pick(self.sim.workers, number)
            self.sim.workers[key][0].drain() if how == "drains" else self.sim.lose_worker(key, dead=how == "dies")

    @precondition(lambda self: len(self.sim.store.rows) < 4)
    @rule(number=NUMBERS, step=NUMBERS)
    def another_run_starts(self, number, step):
        source = self._pick(self.sim.store.rows, number)
        if self.sim.store.rows[source].ended:
            self.sim.fork(source, step + 1)
        else:
            self.sim.submit(thread="t", **self.app)

    def teardown(self):
        try:
            self._let_all_end()
            for key in self.sim.store.rows:
                self._check(key, self.sim.state(key), self.sim.facts(key))
        finally:
            self.sim.close()

    def _let_all_end(self):
        """No approval expires in this time, so a run that misses an answer stays stuck."""
        sim = self.sim
        for letter in sim.undelivered:
            sim.post(*letter)
        sim.settle()
        while questions := [(key, step) for key, step in sim.questions() if not sim.store.rows[key].ended]:
            sim.answer(*questions[0])
            sim.settle()

    def _check(self, key, state, log):
        sim, limits = self.sim, self.app["limits"]
        self.seen.update({fact.operation for fact in log} | {fact.code for fact in log})
        assert state.status in ENDED, "a wake-up was lost"
        assert not state.calls
        assert all(call.result is not None for exchange in state.exchanges for call in exchange.calls)
        assert [fact.operation.removeprefix("run.") in ENDED for fact in log].index(True) == len(log) - 1

        finished = [fact for fact in log if fact.operation.endswith(".completed")]
        assert len({fact.step for fact in finished}) == len(finished)
        mine = {step: operation for (run, step), operation in sim.operations.items() if run == key}
        assert "pending" not in [operation.approval for operation in mine.values()]
        for turn in sim.facts(key, "model.completed"):
            for step, call in enumerate(json.loads(turn.body).get("tool_calls", ()), turn.step + 1):
                if step in mine:
                    assert (mine[step].request.tool, mine[step].request.arguments) == tuple(call["function"].values())

        calls = [step for step, operation in mine.items() if operation.attempt and not operation.request.undo.step]
        assert len(calls) + len(sim.facts(key, "model.completed")) <= limits["steps"]
        assert len(calls) <= limits.get("tool_calls", limits["steps"])
        assert state.input_tokens + state.output_tokens <= limits.get("tokens", 10**6)
        assert all(len(operation.attempted_at) <= limits["attempts"] for operation in mine.values())

        recorded = {fact.step: fact.commit_status for fact in finished}
        assert all(recorded[step] for tool, step in sim.made(key) if tool != "undo"), "an effect went unrecorded"
        assert all(recorded[step] != "not_started" for tool, step in sim.made(key) if tool != "undo")
        undone = {"succeeded": (), "cancelled": ("pay",), "failed": ("pay", "wire")}[state.status]
        due = [fact.step for fact in finished if fact.commit_status == "committed" and fact.name in undone]
        undoings = [operation.request.undo.step for operation in mine.values() if operation.request.undo.step]
        assert undoings == sorted(due, reverse=True)


def test_the_loop_keeps_its_promises_whatever_happens_and_whenever(new_simulation):
    seen = Counter()
    run_state_machine_as_test(
        lambda: Runs(new_simulation(), seen),
        settings=settings(
            derandomize=True,
            database=None,
            deadline=None,
            max_examples=100,
            stateful_step_count=25,
            suppress_health_check=list(HealthCheck),
        ),
    )
    ground = {"compensation.started", "tool.resolved", "approval.decided", "result.held", "output.rejected"}
    assert seen.keys() >= ground | {"takeover", "thread.joined", "run.limited", "deadline_exceeded", "run.succeeded"}
