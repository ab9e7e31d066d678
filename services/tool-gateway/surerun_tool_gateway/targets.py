"""A tool as one run must treat it: as its release pinned it and as it stands now, whichever is stricter."""

from dataclasses import dataclass
from typing import Any

from surerun_internal.v1.gateways_pb2 import InvokeRequest
from surerun_kernel.definitions.manifest import Binding, Manifest, TenantView
from surerun_kernel.definitions.tools import Tool, ToolSpec
from surerun_tool_gateway.backends import Dispatch


@dataclass(slots=True)
class Target:
    spec: ToolSpec
    live: ToolSpec
    binding: Binding[Tool] | None
    manifest: Manifest
    tenant: TenantView

    @classmethod
    def of(cls, spec: ToolSpec, manifest: Manifest, tenant: TenantView) -> "Target":
        binding = tenant.tools.get(spec.name)
        return cls(spec, binding.definition if binding else spec, binding, manifest, tenant)

    @property
    def writes(self) -> bool:
        return self.spec.effect == "write" or self.live.effect == "write"

    @property
    def idempotent(self) -> bool:
        return self.spec.idempotent and self.live.idempotent

    @property
    def has_lookup(self) -> bool:
        return self.binding is not None and self.binding.definition.has_lookup

    @property
    def governed(self) -> bool:
        return _has_controls(self.spec) or _has_controls(self.live)

    def supporting(self, name: str) -> "Target | None":
        """A tool that this one refers to. The release lacks it only if the reference is newer."""
        spec = self.manifest.support.get(name)
        if spec is None and (binding := self.tenant.tools.get(name)):
            spec = binding.definition
        return Target.of(spec, self.manifest, self.tenant) if spec else None

    def dispatch(
        self, request: InvokeRequest, arguments: dict[str, Any], headers: dict[str, str], key: str
    ) -> Dispatch:
        return Dispatch(request, self.spec, self.binding, arguments, key, headers)


def called(request: InvokeRequest, manifest: Manifest) -> ToolSpec | None:
    """The tool that the request is to reach, if the release has it."""
    spec = manifest.tools.get(request.tool)
    if spec and request.HasField("undo"):
        return manifest.support.get(spec.compensate.tool) if spec.compensate else None
    return spec


def _has_controls(spec: ToolSpec) -> bool:
    return bool(spec.policies or spec.bind or spec.scope or spec.approval == "required")
