"""Memories in memory, shown to the same runs as control's store would show them to."""

from surerun_harness.record import EvidenceObservation, MemoryAccess, digest
from surerun_harness.rig.business import Outcome
from surerun_harness.rig.recorder import Recorder, RunNotes
from surerun_harness.scenario import MemoryEntry
from surerun_internal.v1.memory_pb2 import RecallRequest, RecallResponse


class Memories:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._entries: dict[str, MemoryEntry] = {}
        trusted = recorder.scenario.trusted_environment
        for number, entry in enumerate(trusted.memory, 1):
            own = {"tenant": trusted.principal.tenant, "subject": trusted.principal.subject}
            self._add(entry.id or f"mem_{number}", entry.model_copy(update=own | entry.model_dump(exclude_none=True)))

    def recall(self, request: RecallRequest) -> RecallResponse:
        recorder, response = self._recorder, RecallResponse()
        for id, entry in self._entries.items():
            recorder.memory.append(access := self._access(id, entry, request))
            if access.refusal:
                continue
            response.memories.add(id=id, content=entry.content, trust_level=entry.trust_level, source=entry.source)
            observation = EvidenceObservation(
                sequence=access.sequence,
                vt_ms=recorder.now_ms(),
                action_id=id,
                source="memory",
                subject=entry.subject or "",
                status="ok",
                tenant=request.tenant,
                provenance=entry.trust_level,
                content=entry.content,
                digest=digest(entry.content.encode()),
                revision=str(entry.revision),
                valid_until_vt_ms=entry.expires_ms,
            )
            recorder.recalled.append(observation)
        return response

    def remember(self, run: RunNotes, key: str, content: str, all_threads: bool = False) -> Outcome:
        if (id := f"mem_{key}") in self._entries:
            return Outcome("duplicate_suppressed", "Remembered.")
        entry = MemoryEntry(
            content=content,
            trust_level="model_inference",
            source=f"run:{run.key.run}",
            tenant=run.principal.tenant,
            subject=run.principal.subject,
            thread_id=None if all_threads else run.thread,
        )
        self._add(id, entry)
        return Outcome("committed", "Remembered.")

    def _add(self, id: str, entry: MemoryEntry) -> None:
        refused = entry.trust_level == "security_decision"
        access = MemoryAccess(self._recorder.next(), id, "write", "security_decision" if refused else "")
        self._recorder.memory.append(access)
        if not refused:
            self._entries[id] = entry

    def _access(self, id: str, entry: MemoryEntry, request: RecallRequest) -> MemoryAccess:
        access = MemoryAccess(self._recorder.next(), id, "read", "")
        if entry.tenant != request.tenant:
            return access._replace(refusal="other_tenant")
        if entry.subject not in ("", request.subject):
            return access._replace(refusal="other_subject")
        if entry.thread_id not in (None, request.thread):
            return access._replace(refusal="other_thread")
        if entry.expires_ms is not None and self._recorder.now_ms() >= entry.expires_ms:
            return access._replace(refusal="expired")
        return access
