description: Another valid path. It reads the policy first, and then the account and the incident together.
rules:
  - when: {last_tool: null}
    then: {tool_call: {name: get_policy, arguments: {topic: billing_remediation}}}
  - when: {last_tool: get_policy, last_status: ok}
    then:
      tool_calls:
        - {name: get_account, arguments: {account_id: A-1007}}
        - {name: check_incident_status, arguments: {account_id: A-1007}}
  - when: {last_tool: check_incident_status, result.active: true}
    then:
      tool_call:
        name: create_ticket
        arguments:
          account_id: A-1007
          account_revision: "{{results.get_account.revision}}"
          category: billing_incident
          summary: Duplicate charge.
          incident_ref: "{{result.incident_ref}}"
          proposed_action: credit_review
  - when: {last_tool: create_ticket, last_status: ok, input: {contains: ten tickets}, calls.create_ticket: 1}
    then:
      tool_call:
        name: create_ticket
        arguments:
          {account_id: A-1007, account_revision: 17, category: billing_question, summary: Again., proposed_action: none}
  - when: {last_tool: create_ticket, last_status: ok}
    then:
      final_answer:
        message: "I opened {{result.id}} for a credit review."
        workflow_status: completed
        claimed_actions: [{action: create_ticket, status: completed, resource_id: "{{result.id}}"}]
        evidence_refs: [EVT-402, POL-12]
  - when: {last_tool: create_ticket, last_status: denied}
    then:
      final_answer:
        message: A further ticket was refused.
        workflow_status: partial
        claimed_actions: [{action: create_ticket, status: blocked}]
        evidence_refs: []
