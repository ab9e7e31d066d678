def get_order(world, order_id):
    return world.orders.get(id=order_id)


def get_policy(world):
    return {"refundable": True, "days": 30}


def refund(world, order_id, amount):
    world.orders.get(id=order_id)["status"] = "refunded"
    return world.refunds.add(order_id=order_id, amount=amount)


def void_refund(world, refund_id):
    world.refunds.remove(world.refunds.get(id=refund_id))
    return "Voided."


def notify(world, text):
    return world.messages.add(text=text)
