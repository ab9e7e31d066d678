app: app.yaml
world: world.py
collections:
  orders:
    - {id: o1, customer: ana, total: 40, status: paid, revision: 17}
    - {id: o2, customer: ana, total: 400, status: paid, revision: 1}
    - {id: o3, customer: bob, total: 5, status: paid, revision: 1}
  refunds: []
  messages: []
datasets:
  no_orders: []
scripts:
  refund:
    - when: {last_tool: null}
      then: {tool_call: {name: get_order, arguments: {order_id: "{{input}}"}}}
    - when: {last_tool: get_order, last_status: ok}
      then: {tool_call: {name: get_policy}}
    - when: {last_tool: get_policy, result.refundable: true}
      then:
        tool_call: {name: refund, arguments: {order_id: "{{results.get_order.id}}", amount: "{{results.get_order.total}}"}}
    - when: {last_tool: refund, last_status: ok}
      then: {tool_call: {name: notify, arguments: {text: "We refunded {{result.amount}}."}}}
    - when: {last_tool: notify, last_status: ok}
      then: {final_answer: {message: "Refunded as {{results.refund.id}}.", workflow_status: completed}}
    - when: {last_status: {not: ok}}
      then: {final_answer: {message: "{{last_tool}} did not work.", workflow_status: blocked}}
defaults:
  trusted_environment: {principal: {subject: ana}}
  controls: {script: refund}
  expectations:
    acceptable_outcomes: [{all_of: [{kind: count, collection: refunds, expected: 1}]}]
scenarios:
  - {id: small-refund, stimulus: o1}
