import asyncio

from surerun_kernel import virtual_time


def test_timers_that_are_due_together_fire_in_the_order_in_which_they_were_set():
    async def fired():
        order = []
        for number in range(50):
            asyncio.get_running_loop().call_later(0.1 + 0.2 if number % 2 else 0.3, order.append, number)
        await asyncio.sleep(1)
        return order

    assert virtual_time.run(fired()) == list(range(50))
