import asyncio
import gc

import pytest

from surerun_kernel import batching
from surerun_kernel.batching import Batcher, Flights
from surerun_kernel.errors import Invalid, Unavailable


class Doubler:
    """Records its batches, and refuses any that holds a negative number."""

    def __init__(self):
        self.batches = []
        self.began = asyncio.Event()
        self.open = asyncio.Event()
        self.open.set()
        self.outage = False

    async def __call__(self, numbers):
        self.batches.append(numbers)
        self.began.set()
        await self.open.wait()
        if self.outage:
            raise Unavailable("away")
        if min(numbers) < 0:
            raise Invalid(f"{min(numbers)} is negative")
        return [number * 2 for number in numbers]


@pytest.fixture
def doubler():
    return Doubler()


async def test_a_lone_item_goes_on_the_next_turn_of_the_loop(doubler):
    result = Batcher(doubler).submit(1)
    await asyncio.sleep(0)

    assert doubler.batches == [[1]]
    assert await result == 2


async def test_what_arrives_during_one_batch_shares_the_next(doubler):
    batcher = Batcher(doubler)
    doubler.open.clear()
    results = [batcher.submit(0)]
    await doubler.began.wait()
    for number in range(1, 5):
        results.append(batcher.submit(number))
        await asyncio.sleep(0)
    doubler.open.set()

    assert await asyncio.gather(*results) == [0, 2, 4, 6, 8]
    assert doubler.batches == [[0], [1, 2, 3, 4]]


async def test_batches_are_bounded_and_keep_their_order(doubler):
    batcher = Batcher(doubler, largest=2)
    await asyncio.gather(*map(batcher.submit, range(5)))

    assert doubler.batches == [[0, 1], [2, 3], [4]]


async def test_a_bad_item_fails_alone(doubler):
    first, bad, last = map(Batcher(doubler).submit, (1, -2, 3))

    assert (await first, await last) == (2, 6)
    with pytest.raises(Invalid, match="-2 is negative"):
        await bad


async def test_an_outage_fails_the_batch_without_repeating_what_may_have_committed(doubler):
    batcher = Batcher(doubler)
    doubler.outage = True
    results = await asyncio.gather(*map(batcher.submit, (1, 2)), return_exceptions=True)
    doubler.outage = False

    assert [type(result) for result in results] == [Unavailable, Unavailable]
    assert await batcher.submit(3) == 6
    assert doubler.batches == [[1, 2], [3]]


async def test_a_full_queue_refuses_more_until_it_has_drained(doubler):
    batcher = Batcher(doubler, capacity=3)
    accepted = list(map(batcher.submit, range(3)))

    with pytest.raises(Unavailable, match="overloaded"):
        batcher.submit(3)
    assert await asyncio.gather(*accepted) == [0, 2, 4]
    assert await batcher.submit(4) == 8


async def test_an_item_whose_caller_has_left_is_processed_with_the_others(doubler):
    abandoned, awaited = map(Batcher(doubler).submit, (1, 2))
    abandoned.cancel()

    assert await awaited == 4
    assert doubler.batches == [[1, 2]]


async def test_a_rider_waits_for_a_batch_that_something_else_starts(doubler, monkeypatch):
    monkeypatch.setattr(batching, "RIDE_SECONDS", 3600)
    batcher = Batcher(doubler)
    rider = batcher.submit(1, ride=True)
    await asyncio.sleep(0)

    assert doubler.batches == []
    assert await asyncio.gather(rider, batcher.submit(2)) == [2, 4]
    assert doubler.batches == [[1, 2]]


async def test_a_rider_goes_by_itself_when_nothing_comes(doubler):
    assert await Batcher(doubler).submit(1, ride=True) == 2


async def test_callers_of_one_key_share_a_flight_that_outlives_those_who_leave(doubler):
    flights = Flights()
    doubler.open.clear()
    leaving, staying = (flights.join("a", lambda: doubler([1])) for _ in range(2))
    other = flights.join("b", lambda: doubler([2]))
    await doubler.began.wait()
    leaving.cancel()
    doubler.open.set()

    assert (await staying, await other) == ([2], [4])
    assert doubler.batches == [[1], [2]]


async def test_a_failed_flight_fails_its_callers_and_is_not_remembered(doubler):
    flights = Flights()
    with pytest.raises(Invalid):
        await flights.join("a", lambda: doubler([-1]))

    assert "a" not in flights
    assert await flights.join("a", lambda: doubler([1])) == [2]


async def test_a_refusal_that_comes_after_every_caller_has_left_is_no_defect(doubler, caplog):
    flights = Flights()
    doubler.open.clear()
    flights.join("a", lambda: doubler([-1])).cancel()
    await doubler.began.wait()
    doubler.open.set()

    await flights.landed()
    gc.collect()

    assert caplog.records == []
