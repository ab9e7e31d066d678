"""Applying definitions, and reading them and their releases back."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import orjson
from psycopg.types.json import Jsonb

from surerun.v1 import definitions_pb2 as pb
from surerun.v1.content_pb2 import Content
from surerun_control import notifications, pinning, releasing, schedules
from surerun_control.changes import Changes, TenantChange
from surerun_control.credentials import store_secret
from surerun_control.releasing import Catalog, Plan, Step, Stored
from surerun_kernel.database import Database, Params
from surerun_kernel.definitions.apps import App
from surerun_kernel.definitions.kinds import KINDS
from surerun_kernel.definitions.loading import Located, load, nearest
from surerun_kernel.definitions.manifest import PINNED_KINDS, SHARED_KINDS, Manifest, binding_name
from surerun_kernel.definitions.models import Budget, RateLimit
from surerun_kernel.definitions.schedules import Schedule
from surerun_kernel.errors import Conflict, Invalid, NotFound
from surerun_kernel.identity import Caller
from surerun_kernel.rpc.link import Link

_RELEASES = (
    "SELECT r.id, r.app, r.created_at, {manifest} AS manifest, a.app IS NOT NULL AS active FROM releases r"
    " LEFT JOIN active_releases a ON (a.tenant, a.app, a.release) = (r.tenant, r.app, r.id) WHERE r.tenant = %s"
)


class Definitions:
    def __init__(self, database: Database, changes: Changes, vaults: Mapping[str, Link]) -> None:
        """`vaults` names the gateway that keeps the secrets of each kind of definition."""
        self._database = database
        self._changes = changes
        self._vaults = vaults

    async def apply(self, request: pb.ApplyRequest, caller: Caller) -> pb.ApplyResponse:
        caller.require("apply")
        incoming = await asyncio.to_thread(load, request.source, request.filename)
        plan = await self._apply(incoming, request.secrets, caller)
        return pb.ApplyResponse(changes=_changes(plan), releases=_apps(plan), notes=plan.notes)

    async def plan(self, request: pb.PlanRequest, caller: Caller) -> pb.PlanResponse:
        caller.require("apply")
        incoming = await asyncio.to_thread(load, request.source, request.filename)
        catalog = await _catalog(self._database.fetch, caller.tenant)
        plan = await asyncio.to_thread(releasing.plan, catalog, pinning.as_stored(catalog, incoming), None)
        secrets = {use.variable for located in incoming for use in located.definition.secrets()}
        return pb.PlanResponse(changes=_changes(plan), releases=_apps(plan), secrets=sorted(secrets))

    async def register_app(self, request: pb.RegisterAppRequest, caller: Caller) -> pb.RegisterAppResponse:
        caller.require("apply")
        incoming = await asyncio.to_thread(load, request.definition, "", "App")
        if [located.definition.kind for located in incoming] != ["App"]:
            raise Invalid("Send one App here. Other definitions, or several, go to POST /v1/apply.")
        await self._apply(incoming, {}, caller)
        apps = await self.list_apps(pb.ListAppsRequest(), caller)
        return pb.RegisterAppResponse(app=next(app for app in apps.apps if app.name == incoming[0].definition.name))

    async def _apply(self, incoming: Sequence[Located], secrets: Mapping[str, str], caller: Caller) -> Plan:
        """Secrets are stored first, so the references that are committed last always lead somewhere."""
        _check_secrets(incoming, secrets)
        credentials: dict[tuple[str, str], str] = {}
        for kind, variable in {(i.definition.kind, use.variable) for i in incoming for use in i.definition.secrets()}:
            if variable in secrets and (secret := secrets[variable].strip()):
                credentials[kind, variable] = await store_secret(self._vaults[kind], caller.tenant, variable, secret)
        notes: list[str] = []
        if any(map(pinning.is_open, incoming)):
            catalog = await _catalog(self._database.fetch, caller.tenant)
            incoming, notes = await pinning.fill(self._vaults["Tool"], caller.tenant, catalog, incoming, credentials)
        async with self._changes.to(caller.tenant, caller) as change:
            catalog = await _catalog(change.fetch, caller.tenant)
            plan = await asyncio.to_thread(releasing.plan, catalog, incoming, credentials)
            plan.notes = notes
            await _check_budget_keys(change, incoming)
            for step in plan.steps:
                if step.outcome != pb.OUTCOME_UNCHANGED:
                    await _save(change, step, caller)
            for manifest in plan.releases:
                await _activate(change, manifest)
        return plan

    async def delete_definition(
        self, request: pb.DeleteDefinitionRequest, caller: Caller
    ) -> pb.DeleteDefinitionResponse:
        caller.require("apply")
        kind, name = _kind(request.kind), request.name
        async with self._changes.to(caller.tenant, caller) as change:
            catalog = await _catalog(change.fetch, caller.tenant)
            if (kind, name) not in catalog.stored:
                raise NotFound(f"There is no {kind} named `{name[:100]}`.{nearest(name, catalog.names(kind))}")
            if user := catalog.user_of(kind, name):
                raise Conflict(f"The {user.kind} `{user.name}` refers to this {kind}. Change or delete it first.")
            if kind not in PINNED_KINDS:
                await change.fetch(
                    "DELETE FROM bindings WHERE (tenant, kind, name) = (%s, %s, %s)", (caller.tenant, kind, name)
                )
            await change.fetch(
                "DELETE FROM definitions WHERE (tenant, kind, name) = (%s, %s, %s)", (caller.tenant, kind, name)
            )
            if kind == "App":
                await change.fetch("DELETE FROM active_releases WHERE (tenant, app) = (%s, %s)", (caller.tenant, name))
            change.restricts |= kind == "Policy"  # older releases that name it are now refused
            change.restricts |= kind == "Model"
            await change.audit(kind.lower(), name, "deleted")
        return pb.DeleteDefinitionResponse()

    async def list_apps(self, _: pb.ListAppsRequest, caller: Caller) -> pb.ListAppsResponse:
        caller.require_tenant()
        rows = await self._database.fetch(
            "SELECT app, release FROM active_releases WHERE tenant = %s ORDER BY app", (caller.tenant,)
        )
        return pb.ListAppsResponse(apps=[pb.App(name=row.app, release=row.release) for row in rows])

    async def list_definitions(self, request: pb.ListDefinitionsRequest, caller: Caller) -> pb.ListDefinitionsResponse:
        caller.require("apply")
        rows = await self._database.fetch(
            "SELECT kind, name, spec FROM definitions WHERE tenant = %s AND kind = ANY (%s) ORDER BY kind, name",
            (caller.tenant, [_kind(request.kind)] if request.kind else list(KINDS)),
        )
        return pb.ListDefinitionsResponse(
            definitions=[pb.Definition(kind=r.kind, name=r.name, spec=Content(json=r.spec.decode())) for r in rows]
        )

    async def get_release(self, request: pb.GetReleaseRequest, caller: Caller) -> pb.GetReleaseResponse:
        caller.require("apply")
        query = _RELEASES.format(manifest="r.manifest") + " AND r.id = %s"
        if (row := await self._database.first(query, (caller.tenant, request.id))) is None:
            raise NotFound(f"There is no release `{request.id[:100]}`. `surerun releases list` shows them.")
        return pb.GetReleaseResponse(release=_release(row))

    async def list_releases(self, request: pb.ListReleasesRequest, caller: Caller) -> pb.ListReleasesResponse:
        caller.require("apply")
        query = _RELEASES.format(manifest="NULL") + " AND %s IN ('', r.app) ORDER BY r.created_at DESC, r.app"
        rows = await self._database.fetch(query, (caller.tenant, request.app))
        return pb.ListReleasesResponse(releases=map(_release, rows))


async def _catalog(fetch: Callable[[str, Params], Awaitable[list[Any]]], tenant: str) -> Catalog:
    rows = await fetch("SELECT kind, name, spec, credentials FROM definitions WHERE tenant = %s", (tenant,))
    active = await fetch("SELECT app, release FROM active_releases WHERE tenant = %s", (tenant,))
    orphans = await fetch(
        "SELECT kind, name FROM definitions d JOIN keys k ON (k.tenant, k.id) = (d.tenant, d.key_id)"
        " WHERE d.tenant = %s AND kind = 'Schedule' AND revoked",
        (tenant,),
    )
    stored = {(row.kind, row.name): Stored(row.spec, row.credentials) for row in rows}
    return Catalog(stored, dict(active), set(orphans))


def _check_secrets(incoming: Sequence[Located], secrets: Mapping[str, str]) -> None:
    for located in incoming:
        for use in located.definition.secrets():
            secret = secrets.get(use.variable, "").strip()
            if secret and (problem := located.definition.secret_problem(use.variable, secret)):
                raise Invalid(f"{located.where(*use.path)}: ${use.variable} {problem}.")


async def _check_budget_keys(change: TenantChange, incoming: Sequence[Located]) -> None:
    """A budget or rate limit on a mistyped id would bound nothing."""
    for located in incoming:
        if isinstance(budget := located.definition, Budget | RateLimit) and budget.key:
            query = "SELECT 1 FROM keys WHERE (tenant, id) = (%s, %s)"
            if not await change.fetch(query, (change.tenant, budget.key)):
                raise Invalid(f"{located.where('key')}: no key has this id. `surerun key list` shows the ids.")


async def _save(change: TenantChange, step: Step, caller: Caller) -> None:
    definition, (spec, credentials) = step.definition, step.stored
    await change.fetch(
        "INSERT INTO definitions VALUES (%s, %s, %s, %s, %s, %s) ON CONFLICT (tenant, kind, name)"
        " DO UPDATE SET spec = excluded.spec, credentials = excluded.credentials, key_id = excluded.key_id",
        (change.tenant, definition.kind, definition.name, spec, Jsonb(credentials), caller.key_id),
    )
    parts: dict[str, object] = {"definition": orjson.Fragment(spec), "credentials": credentials}
    if isinstance(definition, App) and definition.notify:
        parts["notifying_since"] = await notifications.notifying_since(change, definition.name, definition.notify)
    binding = orjson.dumps(parts)
    if definition.kind in SHARED_KINDS:
        await change.fetch(
            "INSERT INTO bindings VALUES (%s, %s, %s, %s)"
            " ON CONFLICT (tenant, kind, name) DO UPDATE SET binding = excluded.binding",
            (change.tenant, definition.kind, binding_name(definition), binding),
        )
    if isinstance(definition, Schedule):
        await schedules.arm(change, definition)
    change.restricts |= step.restricts
    verb = "created" if step.outcome == pb.OUTCOME_CREATED else "updated"
    await change.audit(definition.kind.lower(), definition.name, verb, binding)


async def _activate(change: TenantChange, manifest: Manifest) -> None:
    tenant, app, release = change.tenant, manifest.app.name, manifest.release
    await change.fetch(
        "INSERT INTO releases VALUES (%s, %s, %s, %s) ON CONFLICT DO NOTHING", (tenant, release, app, manifest.encode())
    )
    await change.fetch(
        "INSERT INTO active_releases VALUES (%s, %s, %s)"
        " ON CONFLICT (tenant, app) DO UPDATE SET release = excluded.release",
        (tenant, app, release),
    )
    await change.audit("release", app, "activated", release.encode())


def _kind(text: str) -> str:
    if (kind := next((kind for kind in KINDS if kind.lower() == text.lower()), None)) is None:
        raise Invalid(f"`{text[:40]}` is not a kind of definition. The kinds are {', '.join(KINDS)}.")
    return kind


def _changes(plan: Plan) -> list[pb.Change]:
    return [pb.Change(kind=s.definition.kind, name=s.definition.name, outcome=s.outcome) for s in plan.steps]


def _apps(plan: Plan) -> list[pb.App]:
    return [pb.App(name=manifest.app.name, release=manifest.release) for manifest in plan.releases]


def _release(row: Any) -> pb.Release:
    release = pb.Release(id=row.id, app=row.app, active=row.active)
    release.created_at.FromDatetime(row.created_at)
    if row.manifest:
        release.manifest.json = row.manifest.decode()
    return release
