openapi: 3.0.3
info: {title: Shop, version: "1"}
servers: [{url: /v1}]
security: [{token: []}]
paths:
  /orders/{order_id}:
    parameters:
      - $ref: "#/components/parameters/OrderId"
    get:
      operationId: getOrder
      summary: Show an order.
      tags: [orders]
  /orders/{order_id}/refunds:
    parameters:
      - $ref: "#/components/parameters/OrderId"
    post:
      operationId: refundOrder
      summary: Refund a part of an order.
      tags: [refunds]
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Refund"}
      x-surerun:
        http:
          query: {reference: "{$key}"}
          lookup:
            path: /orders/{order_id}/refunds
            at: data
            match: {reference: "{$key}"}
components:
  securitySchemes:
    token: {type: http, scheme: bearer}
  parameters:
    OrderId: {name: order_id, in: path, required: true, schema: {type: string}}
  schemas:
    Record:
      type: object
      required: [id]
      properties:
        id: {type: string, readOnly: true}
    Refund:
      allOf:
        - $ref: "#/components/schemas/Record"
        - required: [amount]
          properties:
            amount: {type: number, minimum: 0, exclusiveMinimum: true}
            notify: {type: string, enum: [yes, no], nullable: true}
