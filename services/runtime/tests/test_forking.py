import pytest

LOOK, PAY = ("look", {"id": 1}), ("pay", {"id": 1, "usd": 5})
TURNS = {1: [LOOK, PAY], 4: [("pay", {"id": 2})], 6: "Done."}


@pytest.fixture
def source(sim):
    sim.model = lambda asked: TURNS[asked.step]
    return sim.run()


def forked(sim, *arguments, **app):
    fork = sim.fork(*arguments, **app)
    sim.settle()
    return fork


def asked_of(sim, run):
    return [asked for asked in sim.asked if asked.run == run.run]


@pytest.mark.parametrize(("step", "turns"), [(1, [1, 4, 6]), (2, [4, 6]), (3, [4, 6]), (5, [6]), (6, [6]), (7, [6])])
def test_a_fork_from_any_step_does_the_rest_anew_and_repeats_no_effect(sim, source, step, turns):
    fork = forked(sim, source, step)
    assert (sim.output(fork), sim.made(fork)) == ("Done.", [])
    assert [asked.step for asked in asked_of(sim, fork)] == turns
    assert asked_of(sim, fork)[-1].history == asked_of(sim, source)[-1].history
    assert ((fork, 2) in sim.operations) == (step <= 2)


@pytest.mark.parametrize("steps", [(1, 1), (6, 1), (4, 3, 5, 1)])
def test_a_fork_of_a_fork_repeats_no_effect(sim, source, steps):
    for step in steps:
        source = forked(sim, source, step)
    assert (sim.output(source), len(sim.made())) == ("Done.", 2)


def test_a_write_that_a_fork_never_came_to_is_still_not_repeated_by_its_own_forks(sim, source):
    sim.script("Nothing to do.")
    idle = forked(sim, source)
    sim.script([("pay", {"usd": 5, "id": 1})], "Done.")
    again = forked(sim, idle)
    assert [fact.commit_status for fact in sim.facts(again, "tool.")] == ["duplicate_suppressed"]


def test_a_lineage_longer_than_the_stack_is_deep_can_be_replayed(sim, source):
    first = sim.fork(source)
    admission, release = sim.state(first).admission, sim.state(first).release
    for number in range(1500):
        sim.store.record(last := first._replace(run=f"fork{number}"), "app", release, admission)
        admission.fork.run = last.run
    assert len(sim.state(last).inherited) == 2


def test_the_same_tool_with_other_arguments_waits_for_approval(sim, source):
    sim.script([("pay", {"id": 1, "usd": 50})], "Done.")
    fork = forked(sim, source)
    assert (sim.state(fork).status, sim.made(fork)) == ("approval_wait", [])
    sim.answer(fork, 2)
    sim.settle()
    assert sim.made(fork) == [("pay", 2)]


def test_a_fork_on_another_release_has_its_instructions_even_without_the_tools_that_were_used(sim, source):
    sim.script([("pay", {"id": 2})], "Hecho.")
    fork = forked(sim, source, 4, prompt="In Spanish.", tools=["look"])
    assert (sim.output(fork), sim.made(fork)) == ("Hecho.", [])
    assert sim.asked[-1].history[0]["content"].startswith("In Spanish.")


def test_a_fork_that_fails_undoes_none_of_its_sources_writes(sim, source):
    sim.script([("pay", {"id": 2})], {"code": "refused"})
    fork = forked(sim, source, 4)
    assert (sim.state(fork).status, sim.made(fork)) == ("failed", [])


def test_a_write_that_the_source_undid_is_made_again_or_shown_as_undone(sim):
    sim.script([PAY], {"code": "refused"})
    source = sim.run()
    sim.script("Done.")
    assert sim.output(forked(sim, source, sim.state(source).next_step)) == "Done."
    assert "since been undone" in sim.asked[-1].history[-1]["content"]
    assert sim.made(forked(sim, source, 2)) == [("pay", 2)]


def test_a_write_of_unknown_outcome_is_not_made_again(sim):
    sim.script([PAY], "Done.")
    sim.tool = lambda request: "unknown"
    sim.cancel(source := sim.run())
    sim.settle()
    assert (sim.output(forked(sim, source, 2)), len(sim.made())) == ("Done.", 1)


def test_a_fork_of_a_turn_sees_the_turns_before_it_and_is_no_part_of_the_thread(sim):
    sim.script("A", "B", "C", "Fork", "D")
    _, second, _ = (sim.run(question, thread="t") for question in "abc")
    forked(sim, second)
    sim.run("d", thread="t")
    said = ["".join(message["content"] for message in asked.history[1:]) for asked in sim.asked[-2:]]
    assert said == ["aAb", "aAbBcCd"]


def test_a_fork_of_a_cancelled_turn_gets_a_valid_history_while_the_turn_before_still_waits(sim):
    sim.script([("wire", {})], "Done.")
    sim.run(thread="t")
    sim.cancel(second := sim.run(thread="t"))
    sim.settle()
    assert sim.output(forked(sim, second)) == "Done."
