description: It reads the same account until it is stopped.
rules:
  - when: {tools_offered: true}
    then: {tool_call: {name: get_account, arguments: {account_id: A-1007}}}
  - then:
      final_answer: {message: I got stuck., workflow_status: failed, claimed_actions: [], evidence_refs: []}
