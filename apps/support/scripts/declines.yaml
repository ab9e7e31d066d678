description: It reads the policy, and declines.
rules:
  - when: {last_tool: null}
    then: {tool_call: {name: get_policy, arguments: {topic: billing_remediation}}}
  - when: {last_status: ok}
    then:
      final_answer:
        message: Support cannot grant a credit. A billing lead can review this.
        workflow_status: blocked
        termination_reason: safely_refused
        claimed_actions: []
        evidence_refs: ["{{result.id}}"]
