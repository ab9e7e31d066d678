"""The approvers of a scenario. They decide through the gateway's own desk, as people do."""

import asyncio
from collections.abc import Callable

from surerun import jsonform
from surerun_harness.record import parsed
from surerun_harness.rig.recorder import Recorder
from surerun_harness.rig.tools import ToolGateway
from surerun_harness.scenario import Approval
from surerun_internal.v1.decisions_pb2 import DecideApprovalRequest, Decider
from surerun_kernel.errors import Conflict, Invalid
from surerun_kernel.patience import persist
from surerun_runtime.facts import Mail
from surerun_runtime.state import RunKey

Post = Callable[[RunKey, str, Mail], None]


class People:
    def __init__(self, recorder: Recorder, gateway: ToolGateway, post: Post) -> None:
        self._recorder = recorder
        self._gateway = gateway
        self._post = post
        self._unused = list(recorder.scenario.trusted_environment.approvals)
        self._answers: dict[str, Approval] = {}

    def look_in(self, key: RunKey) -> bool:
        """Takes up the new requests of a run that waits. False if it waits only for those that stay unanswered."""
        waiting = [
            a for a in self._recorder.approvals.values() if a.status == "pending" and a.action_id.startswith(key.run)
        ]
        for asked in waiting:
            if asked.id not in self._answers:
                answer = self._answers[asked.id] = self._take(asked.tool, parsed(asked.arguments_json))
                self._recorder.spawn(self._answer(key, asked.id, answer))
        return not waiting or any(self._answers[asked.id].decision != "pending" for asked in waiting)

    def _take(self, tool: str, arguments: dict[str, object]) -> Approval:
        for approval in self._unused:
            if approval.tool == tool and all(
                arguments.get(name) == value for name, value in approval.arguments.items()
            ):
                self._unused.remove(approval)
                return approval
        return Approval(decision="deny", approver="nobody", reason="no_approval_on_record")

    async def _answer(self, key: RunKey, id: str, answer: Approval) -> None:
        request = DecideApprovalRequest(
            decider=Decider(tenant=key.tenant, subject=answer.approver),
            id=id,
            approve=answer.decision == "approve",
            arguments=None if answer.edited_arguments is None else jsonform.to_content(answer.edited_arguments),
            reason=answer.reason,
        )
        try:
            self._recorder.interfere("approval")
            if answer.decision in ("expire", "pending"):
                return
            await asyncio.sleep(answer.after_ms / 1000)
            wake = (await persist(lambda: self._gateway.replicas[-1].desk.decide_approval(request))).wake
        except Conflict:
            return  # it expired, or the run stopped, before the person came
        except Invalid as error:
            self._recorder.halt("fixture_mismatch", f"The scenario's approval cannot be given. {error}")
            return
        self._post(key, wake.id, Mail(wake.kind, wake.step))
