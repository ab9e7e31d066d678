"""What applying a set of definitions would change. Nothing here does I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar
from urllib.parse import urlsplit

from surerun.v1.definitions_pb2 import OUTCOME_CREATED, OUTCOME_UNCHANGED, OUTCOME_UPDATED, Outcome
from surerun_kernel.definitions.kinds import KINDS, App, Definition, Model, ModelSpec, Tool, ToolSpec
from surerun_kernel.definitions.loading import Located, nearest
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.errors import Invalid

Spec = TypeVar("Spec", ModelSpec, ToolSpec)

_MOST_PROBLEMS = 20


class Stored(NamedTuple):
    spec: bytes
    credential: str | None = None


class Step(NamedTuple):
    definition: Definition
    stored: Stored
    outcome: Outcome.ValueType


@dataclass(slots=True)
class Plan:
    steps: list[Step] = field(default_factory=list)
    releases: list[Manifest] = field(default_factory=list)
    """Those that become active."""


class Catalog:
    """A tenant's definitions by kind and name, each parsed only when it is needed."""

    def __init__(self, stored: Mapping[tuple[str, str], Stored], active: Mapping[str, str]) -> None:
        self.stored = dict(stored)
        self.active = active
        self._parsed: dict[tuple[str, str], Definition] = {}

    def names(self, kind: str) -> list[str]:
        return [name for of_kind, name in self.stored if of_kind == kind]

    def get(self, kind: str, name: str) -> Definition:
        if (kind, name) not in self._parsed:
            self._parsed[kind, name] = KINDS[kind].model_validate_json(self.stored[kind, name].spec)
        return self._parsed[kind, name]

    def put(self, step: Step) -> None:
        key = step.definition.kind, step.definition.name
        self.stored[key], self._parsed[key] = step.stored, step.definition

    def users_of(self, used: set[tuple[str, str]]) -> list[App]:
        apps = (self.get("App", name) for name in self.names("App"))
        return [app for app in apps if isinstance(app, App) and not used.isdisjoint(_parts(app))]


def secret_name(definition: Definition) -> str | None:
    return definition.api_key_env if isinstance(definition, Model) else None


def plan(catalog: Catalog, incoming: Sequence[Located], credentials: Mapping[tuple[str, str], str] | None) -> Plan:
    """`credentials` are by kind and variable; None plans as if none had changed. The catalog is left as it would be."""
    result, problems = Plan(), []
    for located in incoming:
        definition = located.definition
        before = catalog.stored.get((definition.kind, definition.name))
        credential = None
        if variable := secret_name(definition):
            credential = (credentials or {}).get((definition.kind, variable)) or _kept_credential(catalog, definition)
            if not credential and credentials is not None:
                problems.append(f"{located.where('api_key_env')}: ${variable} is not set. Export it and apply again.")
        stored = Stored(definition.model_dump_json(exclude_none=True).encode(), credential)
        outcome = OUTCOME_CREATED if before is None else OUTCOME_UNCHANGED if before == stored else OUTCOME_UPDATED
        result.steps.append(Step(definition, stored, outcome))
    for step in result.steps:
        catalog.put(step)
    problems += [problem for located in incoming for problem in _dangling(catalog, located)][:_MOST_PROBLEMS]
    if problems:
        raise Invalid("\n".join(problems))
    changed: set[tuple[str, str]] = {
        (s.definition.kind, s.definition.name) for s in result.steps if s.outcome != OUTCOME_UNCHANGED
    }
    manifests = (_manifest(catalog, app) for app in catalog.users_of(changed)) if changed else ()
    result.releases = [manifest for manifest in manifests if catalog.active.get(manifest.app.name) != manifest.release]
    return result


def _kept_credential(catalog: Catalog, definition: Definition) -> str | None:
    """A stored secret never follows a definition to another server: whoever may apply could otherwise collect it."""
    if (before := catalog.stored.get((definition.kind, definition.name))) is None:
        return None
    earlier = catalog.get(definition.kind, definition.name)
    same = (secret_name(earlier), _server(earlier)) == (secret_name(definition), _server(definition))
    return before.credential if same else None


def _server(definition: Definition) -> tuple[str, str]:
    return urlsplit((definition.base_url if isinstance(definition, Model) else None) or "")[:2]


def _parts(app: App) -> list[tuple[str, str]]:
    return [("App", app.name), ("Model", app.model), *(("Tool", name) for name in app.tools)]


def _dangling(catalog: Catalog, located: Located) -> list[str]:
    definition = located.definition
    references: list[tuple[str, str, tuple[str | int, ...]]] = []
    if isinstance(definition, App):
        references = [("Model", definition.model, ("model",))]
        references += [("Tool", name, ("tools", index)) for index, name in enumerate(definition.tools)]
    elif definition.kind == "Budget" and definition.app:
        references = [("App", definition.app, ("app",))]
    missing = [reference for reference in references if reference[:2] not in catalog.stored][:_MOST_PROBLEMS]
    return [
        f"{located.where(*path)}: there is no {kind} named `{name}`."
        + (nearest(name, catalog.names(kind)) or " Define it in this file, or apply it first.")
        for kind, name, path in missing
    ]


def _manifest(catalog: Catalog, app: App) -> Manifest:
    tools = {name: _pinned(catalog.get("Tool", name), ToolSpec) for name in app.tools}
    return Manifest(app=app, model=_pinned(catalog.get("Model", app.model), ModelSpec), tools=tools)


def _pinned(definition: Definition, spec: type[Spec]) -> Spec:
    assert isinstance(definition, Model | Tool)
    return spec.model_construct(**{name: getattr(definition, name) for name in spec.model_fields})
