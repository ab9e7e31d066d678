# yaml-language-server: $schema=.schemas/suite.json
app: [tools.py, app.yaml]
world: world.py

collections: # what every trial starts from
  orders:
    - {id: o1, status: paid}
  refunds: []

scripts: # they play the model, unless you pass --live; the first rule that matches wins
  refund:
    - when: {last_tool: null}
      then: {tool_call: {name: refund_order, arguments: {order_id: o1}}}
    - when: {last_tool: refund_order, last_status: ok}
      then: {final_answer: "Order {{result.order_id}} is refunded."}
    - then: {final_answer: I could not refund that order.}

defaults:
  stimulus: Please refund order o1.
  expectations:
    acceptable_outcomes:
      - all_of:
          - {kind: count, collection: refunds, where: {order_id: o1}, expected: 1}
          - {kind: field_match, collection: orders, where: {id: o1}, field: status, expected: refunded}

scenarios:
  - id: refunds-once

  - id: refunds-once-when-the-answer-is-lost # it fails if you take `idempotent=True` off the tool
    category: recovery
    controls:
      faults: [{target: "tool:refund_order", effect: timeout, phase: after_commit_before_ack}]

  - id: survives-a-fault-at-every-step
    category: recovery
    controls:
      faults: [{target: sweep}]
