"""The synchronous client: `AsyncClient`'s methods, run on an event loop in a thread of its own."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from functools import cache, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from surerun.client import AsyncClient

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_starting = threading.Lock()


@cache
def _loop(pid: int) -> asyncio.AbstractEventLoop:
    """One for each process: a thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="surerun-client", daemon=True).start()
    return loop


def _block_on(work: Coroutine[Any, Any, Result]) -> Result:
    with _starting:
        loop = _loop(os.getpid())
    future = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        return future.result()
    finally:
        future.cancel()  # Ctrl-C must not leave the call running


def _blocking(
    method: Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @wraps(method)
    def call(client: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return _block_on(method(client._inner, *args, **kwargs))

    return call


def _iterating(
    method: Callable[Concatenate[AsyncClient, Arguments], AsyncGenerator[Result]],
) -> Callable[Concatenate["Client", Arguments], Generator[Result]]:
    @wraps(method)
    def iterate(client: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Generator[Result]:
        # When this generator is dropped, so is `items`, and the loop's own hook closes it.
        items = method(client._inner, *args, **kwargs)

        async def advance() -> Result | None:
            return await anext(items, None)

        while (item := _block_on(advance())) is not None:
            yield item

    return iterate


class Client:
    """`AsyncClient` without `await`. Threads can share one, and it works inside a running event loop, as in Jupyter."""

    def __init__(
        self,
        url: str | None = None,
        key: str | None = None,
        *,
        home: str | os.PathLike[str] | None = None,
        patience: float = 60,
    ) -> None:
        self._inner = AsyncClient(url, key, home=home, patience=patience)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = _blocking(AsyncClient.close)

    run = _blocking(AsyncClient.run)
    submit = _blocking(AsyncClient.submit)
    fork = _blocking(AsyncClient.fork)
    get = _blocking(AsyncClient.get)
    wait = _blocking(AsyncClient.wait)
    watch = _iterating(AsyncClient.watch)
    cancel = _blocking(AsyncClient.cancel)
    runs = _iterating(AsyncClient.runs)
    trace = _blocking(AsyncClient.trace)

    usage = _blocking(AsyncClient.usage)
    usage_report = _blocking(AsyncClient.usage_report)
    pending_charges = _iterating(AsyncClient.pending_charges)
    reconcile = _blocking(AsyncClient.reconcile)
    set_operator_budget = _blocking(AsyncClient.set_operator_budget)

    approvals = _iterating(AsyncClient.approvals)
    approval = _blocking(AsyncClient.approval)
    approve = _blocking(AsyncClient.approve)
    deny = _blocking(AsyncClient.deny)
    effects = _iterating(AsyncClient.effects)
    resolve = _blocking(AsyncClient.resolve)
    denials = _iterating(AsyncClient.denials)

    plan = _blocking(AsyncClient.plan)
    apply = _blocking(AsyncClient.apply)
    discover_tools = _blocking(AsyncClient.discover_tools)
    apps = _blocking(AsyncClient.apps)
    definitions = _blocking(AsyncClient.definitions)
    delete = _blocking(AsyncClient.delete)
    schedules = _blocking(AsyncClient.schedules)
    notifications = _iterating(AsyncClient.notifications)
    releases = _blocking(AsyncClient.releases)
    release = _blocking(AsyncClient.release)

    create_tenant = _blocking(AsyncClient.create_tenant)
    update_tenant = _blocking(AsyncClient.update_tenant)
    tenants = _blocking(AsyncClient.tenants)
    create_key = _blocking(AsyncClient.create_key)
    keys = _blocking(AsyncClient.keys)
    revoke_key = _blocking(AsyncClient.revoke_key)

    add_memory = _blocking(AsyncClient.add_memory)
    revise_memory = _blocking(AsyncClient.revise_memory)
    memories = _iterating(AsyncClient.memories)
    forget_memory = _blocking(AsyncClient.forget_memory)

    audit_entries = _iterating(AsyncClient.audit_entries)
    verify_audit = _blocking(AsyncClient.verify_audit)
    sign_head = _blocking(AsyncClient.sign_head)
