"""What applying a set of definitions would change. Nothing here does I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from surerun.v1.definitions_pb2 import OUTCOME_CREATED, OUTCOME_UNCHANGED, OUTCOME_UPDATED, Outcome
from surerun_kernel import json_schemas
from surerun_kernel.definitions.apps import App, AppSpec
from surerun_kernel.definitions.built_in import BUILT_IN_NAMES, built_in_tools
from surerun_kernel.definitions.declared import Reference, SecretUse
from surerun_kernel.definitions.kinds import KINDS, Definition
from surerun_kernel.definitions.loading import Located, nearest
from surerun_kernel.definitions.manifest import Manifest
from surerun_kernel.definitions.models import ModelSpec
from surerun_kernel.definitions.schedules import Schedule
from surerun_kernel.definitions.tools import Tool, ToolSpec
from surerun_kernel.errors import Invalid

Spec = TypeVar("Spec", AppSpec, ModelSpec, ToolSpec)

_MOST_PROBLEMS = 20


class Stored(NamedTuple):
    spec: bytes
    credentials: dict[str, str]


class Step(NamedTuple):
    definition: Definition
    stored: Stored
    outcome: Outcome.ValueType
    restricts: bool


@dataclass(slots=True)
class Plan:
    steps: list[Step] = field(default_factory=list)
    releases: list[Manifest] = field(default_factory=list)
    """Those that become active."""
    notes: list[str] = field(default_factory=list)


class Catalog:
    """A tenant's definitions by kind and name, each parsed only when it is needed."""

    def __init__(
        self,
        stored: Mapping[tuple[str, str], Stored],
        active: Mapping[str, str],
        orphans: Collection[tuple[str, str]] = (),
    ) -> None:
        """`orphans` act for a key that has been revoked. Applying one, even unchanged, hands it to the caller."""
        self.orphans = orphans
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

    def user_of(self, kind: str, name: str) -> Definition | None:
        others = (self.get(*key) for key in self.stored if key != (kind, name))
        return next((other for other in others if any(r[:2] == (kind, name) for r in other.references())), None)

    def alternates_of(self, app: App) -> list[str]:
        model = self.get("Model", app.model)
        assert isinstance(model, ModelSpec)
        return model.alternates

    def support_of(self, app: App) -> list[str]:
        """The tools that the app's own tools refer to, and those that these refer to."""
        support: list[str] = []
        for name in chain(app.tools, support):
            referred = (r.name for r in self.get("Tool", name).references() if r.kind == "Tool")
            support += [other for other in dict.fromkeys(referred) if other not in support]
        return support


def plan(catalog: Catalog, incoming: Sequence[Located], credentials: Mapping[tuple[str, str], str] | None) -> Plan:
    """`credentials` are by kind and variable; None plans as if none had changed. The catalog is left as it would be."""
    problems: list[str] = []
    result = Plan([_step(catalog, located, credentials, problems) for located in incoming])
    for step in result.steps:
        catalog.put(step)
    for located in incoming:
        if len(problems) < _MOST_PROBLEMS:
            problems += _reserved(located) or _dangling(catalog, located)
    if problems := problems or _misfit_inputs(catalog, incoming) + _reads_that_write(catalog, incoming):
        raise Invalid("\n".join(problems[:_MOST_PROBLEMS]))
    changed = {(str(s.definition.kind), s.definition.name) for s in result.steps if s.outcome != OUTCOME_UNCHANGED}
    for name in catalog.names("App") if changed else ():
        app = catalog.get("App", name)
        assert isinstance(app, App)
        parts = [("App", name), ("Model", app.model), *(("Tool", t) for t in (*app.tools, *catalog.support_of(app)))]
        parts += [("Model", other) for other in catalog.alternates_of(app)]
        if not changed.isdisjoint(parts) and (manifest := manifest_of(catalog, app)).release != catalog.active.get(
            name
        ):
            result.releases.append(manifest)
    return result


def _step(
    catalog: Catalog, located: Located, credentials: Mapping[tuple[str, str], str] | None, problems: list[str]
) -> Step:
    definition = located.definition
    before = catalog.stored.get((definition.kind, definition.name))
    earlier: Any = catalog.get(definition.kind, definition.name) if before else None
    # A stored secret never follows a definition to another server: whoever may apply could otherwise collect it.
    known = {_destination(use) for use in earlier.secrets()} if before else set()
    ids = {}
    for use in definition.secrets():
        if given := (credentials or {}).get((definition.kind, use.variable)):
            ids[use.variable] = given
        elif before and _destination(use) in known:
            ids[use.variable] = before.credentials[use.variable]
        elif credentials is not None:
            problems.append(f"{located.where(*use.path)}: {unset(use.variable)}")
    stored = Stored(definition.model_dump_json(exclude_none=True).encode(), ids)
    if stored == before and (definition.kind, definition.name) not in catalog.orphans:
        return Step(definition, stored, OUTCOME_UNCHANGED, restricts=False)
    return Step(definition, stored, OUTCOME_UPDATED if before else OUTCOME_CREATED, definition.restricts(earlier))


def unset(variable: str) -> str:
    """What stands where a variable's name should may be the secret itself, and is then not repeated."""
    if variable.isupper() and (len(variable) < 16 or "_" in variable):
        return f"${variable} is not set. Export it and apply again."
    return "the environment variable named here is not set. Give a variable's name, export it, and apply again."


def _destination(use: SecretUse) -> tuple[str, ...]:
    parts = urlsplit(use.url)
    return (use.variable, parts.scheme, parts.netloc) if parts.netloc else (use.variable, use.url)


def _reserved(located: Located) -> list[str]:
    definition = located.definition
    places = [reference for reference in definition.references() if reference.kind == "Tool"]
    if definition.kind == "Tool":
        places.append(Reference("Tool", definition.name, ("name",)))
    return [
        f"{located.where(*path)}: `{name}` is a built-in tool, which an app gets with `memory: write`."
        " Give your own tool another name."
        for _, name, path in places
        if name in BUILT_IN_NAMES
    ]


def _dangling(catalog: Catalog, located: Located) -> list[str]:
    missing = [reference for reference in located.definition.references() if reference[:2] not in catalog.stored]
    return [
        f"{located.where(*path)}: there is no {kind} named `{name}`."
        + (nearest(name, catalog.names(kind)) or " Define it in this file, or apply it first.")
        for kind, name, path in missing[:_MOST_PROBLEMS]
    ]


def _misfit_inputs(catalog: Catalog, incoming: Sequence[Located]) -> list[str]:
    """Checked when either the schedule or its app is applied."""
    places = {(str(located.definition.kind), located.definition.name): located for located in incoming}
    problems = []
    for name in catalog.names("Schedule"):
        schedule = catalog.get("Schedule", name)
        assert isinstance(schedule, Schedule)
        if located := places.get(("Schedule", name)) or places.get(("App", schedule.app)):
            app = catalog.get("App", schedule.app)
            assert isinstance(app, App)
            if misfit := json_schemas.misfit(json_schemas.compile_schema(app.input_schema or {}), schedule.input):
                where = located.where("input" if located.definition is schedule else "input_schema")
                cause = f"the input of the schedule `{name}` does not fit the `input_schema` of `{app.name}`"
                problems.append(f"{where}: {cause}: {misfit}.")
    return problems


def _reads_that_write(catalog: Catalog, incoming: Sequence[Located]) -> list[str]:
    return [
        f"{located.where('reads', name, 'tool')}: `reads` can call only a tool with `effect: read`."
        for located in incoming
        if isinstance(located.definition, Tool)
        for name, read in located.definition.reads.items()
        if isinstance(source := catalog.get("Tool", read.tool), Tool) and source.effect != "read"
    ]


def manifest_of(catalog: Catalog, app: App) -> Manifest:
    return Manifest(
        app=_pinned(app, AppSpec),
        model=_pinned(catalog.get("Model", app.model), ModelSpec),
        tools={name: _pinned(catalog.get("Tool", name), ToolSpec) for name in app.tools} | built_in_tools(app),
        support={name: _pinned(catalog.get("Tool", name), ToolSpec) for name in catalog.support_of(app)},
        alternates={name: _pinned(catalog.get("Model", name), ModelSpec) for name in catalog.alternates_of(app)},
    )


def _pinned(definition: Definition, spec: type[Spec]) -> Spec:
    return spec.model_construct(**{name: getattr(definition, name) for name in spec.model_fields})
