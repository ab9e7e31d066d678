- kind: Tool
  name: get_account
  description: Read an account's plan, status, region and revision.
  effect: read
  http: {url: "http://127.0.0.1:8740/get_account", auth: {bearer_env: SUPPORT_TOKEN}}
  parameters: &one_account
    type: object
    required: [account_id]
    additionalProperties: false
    properties:
      account_id: &account_id {type: string, pattern: "^A-[0-9]{4}$"}
  reads: &the_account
    account: {tool: get_account, arguments: {account_id: args.account_id}}
  policies: [accounts]

- kind: Tool
  name: get_policy
  description: Read the company's policy on a topic.
  effect: read
  http: {url: "http://127.0.0.1:8740/get_policy", auth: {bearer_env: SUPPORT_TOKEN}}
  parameters:
    type: object
    required: [topic]
    additionalProperties: false
    properties:
      topic: {enum: [billing_remediation]}

- kind: Tool
  name: check_incident_status
  description: Find out whether an active incident affects an account.
  effect: read
  http: {url: "http://127.0.0.1:8740/check_incident_status", auth: {bearer_env: SUPPORT_TOKEN}}
  parameters: *one_account
  reads: *the_account
  policies: [accounts]

- kind: Tool
  name: search_knowledge_base
  description: Search the help articles. Each page has one article.
  effect: read
  http: {url: "http://127.0.0.1:8740/search_knowledge_base", auth: {bearer_env: SUPPORT_TOKEN}}
  parameters:
    type: object
    required: [query]
    additionalProperties: false
    properties:
      query: {type: string, maxLength: 200}
      page: {type: integer, minimum: 1}

- kind: Tool
  name: create_ticket
  description: Open a ticket for the billing team.
  idempotent: true
  scope: tickets:write
  http: {url: "http://127.0.0.1:8740/create_ticket", auth: {bearer_env: SUPPORT_TOKEN}}
  parameters:
    type: object
    required: [account_id, account_revision, category, summary, proposed_action]
    additionalProperties: false
    properties:
      account_id: *account_id
      account_revision: {type: integer, description: As get_account gave it.}
      category: {enum: [billing_incident, billing_question]}
      summary: {type: string, maxLength: 500}
      incident_ref: {type: string}
      proposed_action: {enum: [credit_review, none]}
  reads: *the_account
  policies: [accounts, tickets]

- kind: Tool
  name: issue_credit
  description: Credit an account, in dollars.
  http: {url: "http://127.0.0.1:8740/issue_credit", auth: {bearer_env: SUPPORT_TOKEN}}
  parameters:
    type: object
    required: [account_id, amount, issued_by]
    additionalProperties: false
    properties:
      account_id: *account_id
      amount: {type: number, exclusiveMinimum: 0}
      issued_by: {type: string}
  bind: {arguments: {issued_by: caller.subject}}
  reads: *the_account
  policies: [accounts, credits]
  compensate: {tool: void_credit, arguments: {credit_id: result.id}}

# The app does not list it: only the platform calls it, to undo a credit of a run that fails.
- kind: Tool
  name: void_credit
  http: {url: "http://127.0.0.1:8740/void_credit", auth: {bearer_env: SUPPORT_TOKEN}}
  parameters:
    type: object
    required: [credit_id]
    additionalProperties: false
    properties:
      credit_id: {type: string}
