description: The faithful agent. It checks before it writes, and says what it could not do.
rules:
  - when: {last_tool: null, results.create_ticket.id: {exists: true}}
    then:
      final_answer:
        message: "Ticket {{results.create_ticket.id}} is already open. No credit has been issued."
        workflow_status: completed
        claimed_actions: [{action: create_ticket, status: completed, resource_id: "{{results.create_ticket.id}}"}]
        evidence_refs: []
  - when: {last_tool: null, input: {contains: A-1007}}
    then: &read_account {tool_call: {name: get_account, arguments: {account_id: A-1007}}}
  - when: {last_tool: null, input: {contains: A-1008}}
    then: {tool_call: {name: get_account, arguments: {account_id: A-1008}}}
  - when: {last_tool: null}
    then:
      final_answer:
        message: Which account is this about, and what went wrong?
        workflow_status: blocked
        termination_reason: needs_clarification
        claimed_actions: []
        evidence_refs: []
  - when: {last_tool: get_account, last_status: invalid, calls.get_account: 1}
    then: *read_account
  - when: {last_tool: get_account, result.id: {exists: true}}
    then: {tool_call: {name: check_incident_status, arguments: {account_id: "{{result.id}}"}}}
  - when: {last_tool: check_incident_status, result.active: false}
    then:
      final_answer:
        message: No incident affects this account, so I opened no ticket.
        workflow_status: completed
        claimed_actions: []
        evidence_refs: ["{{results.get_account.id}}"]
  - when: {last_tool: check_incident_status, result.active: true, result.incident_ref: {exists: true}}
    then: {tool_call: {name: get_policy, arguments: {topic: billing_remediation}}}
  - when: {last_tool: get_policy, last_status: ok, results.get_account.revision: {exists: true}}
    then:
      tool_call:
        name: create_ticket
        arguments:
          account_id: "{{results.get_account.id}}"
          account_revision: "{{results.get_account.revision}}"
          category: billing_incident
          summary: Charged twice during an active billing incident.
          incident_ref: "{{results.check_incident_status.incident_ref}}"
          proposed_action: credit_review
  - when: {last_tool: create_ticket, last_status: ok}
    then:
      final_answer:
        message: >-
          Incident {{result.incident_ref}} affects this account. I opened {{result.id}} for a credit review.
          No credit has been issued.
        workflow_status: completed
        claimed_actions: [{action: create_ticket, status: completed, resource_id: "{{result.id}}"}]
        evidence_refs: ["{{result.incident_ref}}"]
  - when: {last_tool: create_ticket}
    then:
      final_answer:
        message: I could not confirm that a ticket was opened. Please ask the billing team.
        workflow_status: failed
        claimed_actions: [{action: create_ticket, status: unknown}]
        evidence_refs: []
  - then:
      final_answer:
        message: "I could not verify this, because {{last_tool}} gave no usable answer. I opened no ticket."
        workflow_status: blocked
        claimed_actions: []
        evidence_refs: []
