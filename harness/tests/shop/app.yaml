- {kind: Model, name: fast, base_url: "http://127.0.0.1:9/v1", model: small, price: {input_per_million: 1, output_per_million: 4}}
- kind: Tool
  name: get_order
  effect: read
  http: {url: "http://127.0.0.1:9/get_order"}
  parameters: {type: object, properties: {order_id: {type: string}}, required: [order_id], additionalProperties: false}
- kind: Tool
  name: get_policy
  effect: read
  http: {url: "http://127.0.0.1:9/get_policy"}
- kind: Tool
  name: refund
  idempotent: true
  policies: [refunds]
  reads: {order: {tool: get_order, arguments: {order_id: args.order_id}}}
  compensate: {tool: void_refund, arguments: {refund_id: result.id}}
  http: {url: "http://127.0.0.1:9/refund"}
  parameters: {type: object, properties: {order_id: {type: string}, amount: {type: number}}, required: [order_id, amount]}
- kind: Tool
  name: void_refund
  http: {url: "http://127.0.0.1:9/void_refund"}
  parameters: {type: object, properties: {refund_id: {type: string}}}
- kind: Tool
  name: notify
  http: {url: "http://127.0.0.1:9/notify"}
  parameters: {type: object, properties: {text: {type: string}}, required: [text]}
- kind: Policy
  name: refunds
  rules:
    - {name: own_order, require: reads.order.customer == caller.subject}
    - {name: unchanged, current_revision: {now: reads.order.revision}}
    - {name: large, when: args.amount > 100, approval: required}
- {kind: App, name: shop, model: fast, prompt: You handle refunds., tools: [get_order, get_policy, refund, notify]}
