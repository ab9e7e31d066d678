"""The simulated tools: one function for each of the app's, acting on the suite's `collections`."""

from surerun_harness.world import Record, World


def refund_order(world: World, order_id: str) -> Record:
    world.orders.get(id=order_id)["status"] = "refunded"  # `get` rejects the call if there is no such order
    return world.refunds.add(order_id=order_id)
