"""The asynchronous client. All of the client's behaviour is here; `Client` only blocks on it."""

import asyncio
import math
import os
import time
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, Self

from surerun import jsonform, sources, watching
from surerun.audit import AuditMethods
from surerun.connection import resolve
from surerun.decisions import DecisionMethods
from surerun.discovery import DiscoveryMethods
from surerun.errors import Invalid, Timeout
from surerun.memories import MemoryMethods
from surerun.records import Record, Run
from surerun.spending import UsageMethods
from surerun.transport import Transport
from surerun.v1 import definitions_pb2 as definitions
from surerun.v1 import notifications_pb2 as notifications
from surerun.v1 import runs_pb2 as runs
from surerun.v1 import schedules_pb2 as schedules
from surerun.v1 import tenants_pb2 as tenants

Deadline = str | float | timedelta
Principal = str | Mapping[str, Any]
Definitions = str | os.PathLike[str]

STATUSES = {name: runs.RunStatus.ValueType(n) for n, name in jsonform.enum_names(runs.RunStatus.DESCRIPTOR).items()}

_POLL_SECONDS = 10
_PAGE = 200


class AsyncClient(AuditMethods, DecisionMethods, DiscoveryMethods, MemoryMethods, UsageMethods):
    """Connects on first use, to `url` with `key`, else `SURERUN_URL` and `SURERUN_KEY`, else the stack in `home`.

    Calls that are safe to repeat ride out an outage of up to `patience` seconds, and then raise `Unavailable`.
    """

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        patience: float = 60,
    ) -> None:
        self._transport = Transport(partial(resolve, url, key, Path(home).expanduser() if home else None), patience)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Cancels the calls in flight. Their runs go on."""
        await self._transport.close()

    # Runs

    async def run(
        self,
        app: str,
        input: Any,
        *,
        idempotency_key: str | None = None,
        deadline: Deadline | None = None,
        thread: str | None = None,
        on_behalf_of: Principal | None = None,
        timeout: float | None = None,
    ) -> Run:
        """`submit`, then `wait`. A run that fails is returned, not raised."""
        submitted = await self.submit(app, input, idempotency_key, deadline, thread=thread, on_behalf_of=on_behalf_of)
        return await self.wait(submitted.id, timeout)

    async def submit(
        self,
        app: str,
        input: Any,
        idempotency_key: str | None = None,
        deadline: Deadline | None = None,
        *,
        thread: str | None = None,
        on_behalf_of: Principal | None = None,
    ) -> Record:
        """Starts a run on text or any JSON value, and returns its `id` and `status` once it is durable.

        The same `idempotency_key` gives the same run. Without one, a key is made up for this call's own retries.
        `deadline` is seconds, a `timedelta`, or text such as `5m`. Runs that name one `thread` are the turns of a
        conversation. `on_behalf_of` is a subject, or a mapping of `subject`, `groups` and `attributes`.
        """
        try:
            content = jsonform.to_content(input)
        except ValueError as error:
            raise Invalid(f"The input must be text or a JSON value: {error}.") from None
        request = runs.SubmitRunRequest(
            app=app,
            input=content,
            idempotency_key=idempotency_key or os.urandom(16).hex(),
            deadline=_duration(deadline),
            thread=thread or "",
            on_behalf_of=None if on_behalf_of is None else _principal(on_behalf_of),
        )
        return Record(await self._transport.call(request, runs.SubmitRunResponse))

    async def fork(
        self, id: str, step: int = 1, *, release: str | None = None, idempotency_key: str | None = None
    ) -> Record:
        """Starts a run that has the history of an ended one before `step`, and repeats none of its writes."""
        if not 1 <= step < 2**32:
            raise Invalid("`step` is the number of one of the run's steps, from 1.")
        key = idempotency_key or os.urandom(16).hex()
        request = runs.ForkRunRequest(id=id, step=step, release=release or "", idempotency_key=key)
        return Record(await self._transport.call(request, runs.ForkRunResponse))

    async def get(self, id: str, wait: float = 0) -> Run:
        """The run as it is now, or after up to `wait` seconds if it has neither ended nor come to wait on a person."""
        if not wait >= 0:
            raise Invalid("`wait` is a number of seconds, from 0.")
        until = time.monotonic() + wait
        while True:
            held = max(0, min(until - time.monotonic(), _POLL_SECONDS))
            response = await self._transport.call(runs.GetRunRequest(id=id, wait=held), runs.GetRunResponse, held)
            run = Run(response.run)
            if run.ended or run.waits_on_a_person or time.monotonic() >= until:
                return run

    async def wait(self, id: str, timeout: float | None = None) -> Run:
        """The run, once it ends or waits on a person. Raises `Timeout` after `timeout` seconds; the run goes on."""
        try:
            async with asyncio.timeout(timeout):
                return await self.get(id, math.inf)
        except TimeoutError:
            raise Timeout(
                f"Run {id} has not ended after {timeout:g} s. It goes on: wait again, or cancel it."
            ) from None

    async def watch(self, id: str, after: int = 0) -> AsyncGenerator[Record]:
        """The run's events past sequence `after`, with live tokens between them, each once. Ends with the run."""
        async with aclosing(watching.events(self._transport, id, after)) as events:
            async for event in events:
                yield Record(event)

    async def cancel(self, id: str) -> Run:
        """Asks the run to stop. A run that has ended stays as it is. Only a tool's `compensate` undoes a write."""
        return Run((await self._transport.call(runs.CancelRunRequest(id=id), runs.CancelRunResponse)).run)

    async def runs(
        self, app: str | None = None, status: str | None = None, limit: int | None = None, *, thread: str | None = None
    ) -> AsyncGenerator[Run]:
        """Newest first, without outputs. The list may lag by a moment; `get` never does."""
        if status is not None and status not in STATUSES:
            raise Invalid(f"`{status}` is not a run status. Use one of: {', '.join(STATUSES)}.")
        request = runs.ListRunsRequest(
            app=app or "", thread=thread or "", status=STATUSES[status] if status else runs.RUN_STATUS_UNSPECIFIED
        )
        left = math.inf if limit is None else limit
        while left > 0:
            request.limit = int(min(left, _PAGE))
            page = await self._transport.call(request, runs.ListRunsResponse)
            for run in page.runs:
                yield Run(run)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token
            left -= len(page.runs)

    async def trace(self, id: str) -> Record:
        """The run so far as `spans`, parents first."""
        return Record(await self._transport.call(runs.GetTraceRequest(id=id), runs.GetTraceResponse))

    # Definitions

    async def plan(self, source: Definitions, *, filename: str | None = None) -> Record:
        """The `changes` and `releases` that `apply` would make, and the `secrets` that it would read."""
        text, name = await asyncio.to_thread(sources.load, source)
        request = definitions.PlanRequest(source=text, filename=filename or name)
        return Record(await self._transport.call(request, definitions.PlanResponse))

    async def apply(
        self, source: Definitions, *, filename: str | None = None, environment: Mapping[str, str] | None = None
    ) -> Record:
        """Creates or updates all the definitions in a file, or in YAML or JSON text, or none of them.

        The variables that they name, such as in `api_key_env`, are read from `environment` or else the process's.
        """
        text, name = await asyncio.to_thread(sources.load, source)
        plan = await self.plan(text, filename=filename or name)
        secrets = sources.secrets(plan.secrets, text, os.environ if environment is None else environment)
        request = definitions.ApplyRequest(source=text, filename=filename or name, secrets=secrets)
        return Record(await self._transport.call(request, definitions.ApplyResponse))

    async def apps(self) -> list[Record]:
        response = await self._transport.call(definitions.ListAppsRequest(), definitions.ListAppsResponse)
        return list(map(Record, response.apps))

    async def definitions(self, kind: str | None = None) -> list[Record]:
        request = definitions.ListDefinitionsRequest(kind=kind or "")
        response = await self._transport.call(request, definitions.ListDefinitionsResponse)
        return list(map(Record, response.definitions))

    async def delete(self, kind: str, name: str) -> None:
        """Deletes a definition that no other refers to. Releases, and runs in flight, are not affected."""
        request = definitions.DeleteDefinitionRequest(kind=kind, name=name)
        await self._transport.call_once(request, definitions.DeleteDefinitionResponse)

    async def schedules(self) -> list[Record]:
        response = await self._transport.call(schedules.ListSchedulesRequest(), schedules.ListSchedulesResponse)
        return list(map(Record, response.schedules))

    async def notifications(
        self, *, app: str | None = None, run: str | None = None, state: str | None = None
    ) -> AsyncGenerator[Record]:
        """The webhooks of apps' `notify`, newest first. `state` is `pending`, `delivered` or `failed`."""
        request = notifications.ListNotificationsRequest(app=app or "", run=run or "", state=state or "")
        async for page in self._transport.pages(request, notifications.ListNotificationsResponse):
            for notification in page.notifications:
                yield Record(notification)

    async def releases(self, app: str | None = None) -> list[Record]:
        """Newest first, without manifests."""
        request = definitions.ListReleasesRequest(app=app or "")
        response = await self._transport.call(request, definitions.ListReleasesResponse)
        return list(map(Record, response.releases))

    async def release(self, id: str) -> Record:
        response = await self._transport.call(definitions.GetReleaseRequest(id=id), definitions.GetReleaseResponse)
        return Record(response.release)

    # Access. Creating is not repeated, because the first try's key would be lost.

    async def create_tenant(self, name: str) -> Record:
        """Returns the `tenant` and its first `key`. Needs the operator's key, which a local home holds."""
        request = tenants.CreateTenantRequest(name=name)
        return Record(await self._transport.call_once(request, tenants.CreateTenantResponse))

    async def update_tenant(self, name: str, *, max_concurrent_runs: int) -> Record:
        """Sets how many of the tenant's runs may be under way at once. 0 is the runtime's default."""
        if not 0 <= max_concurrent_runs < 2**32:
            raise Invalid("`max_concurrent_runs` is a number of runs, or 0 for the default.")
        request = tenants.UpdateTenantRequest(name=name, max_concurrent_runs=max_concurrent_runs)
        return Record((await self._transport.call(request, tenants.UpdateTenantResponse)).tenant)

    async def tenants(self) -> list[Record]:
        response = await self._transport.call(tenants.ListTenantsRequest(), tenants.ListTenantsResponse)
        return list(map(Record, response.tenants))

    async def create_key(self, subject: str, groups: Iterable[str] = (), scopes: Iterable[str] = ()) -> Record:
        """Returns the key's `id`, and the `key` itself, which cannot be read again."""
        request = tenants.CreateKeyRequest(subject=subject, groups=_names(groups), scopes=_names(scopes))
        return Record(await self._transport.call_once(request, tenants.CreateKeyResponse))

    async def keys(self) -> list[Record]:
        response = await self._transport.call(tenants.ListKeysRequest(), tenants.ListKeysResponse)
        return list(map(Record, response.keys))

    async def revoke_key(self, id: str) -> None:
        """Returns once no service accepts the key any more."""
        await self._transport.call(tenants.RevokeKeyRequest(id=id), tenants.RevokeKeyResponse)


def _duration(deadline: Deadline | None) -> str:
    if deadline is None or isinstance(deadline, str):
        return deadline or ""
    return f"{deadline.total_seconds() if isinstance(deadline, timedelta) else deadline:.3f}s"


def _principal(given: Principal) -> runs.Principal:
    try:
        return jsonform.from_json({"subject": given} if isinstance(given, str) else dict(given), runs.Principal)
    except ValueError as error:
        raise Invalid(f"`on_behalf_of`: {error}") from None


def _names(names: Iterable[str]) -> Iterable[str]:
    """A lone string is one name, and not one for each of its letters."""
    return [names] if isinstance(names, str) else names
