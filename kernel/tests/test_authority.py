"""The one-second rule, on a clock that the tests move."""

import asyncio
from types import SimpleNamespace

import pytest

from surerun_cli.stack.ports import Claims
from surerun_harness.waiting import eventually
from surerun_internal.v1 import authority_pb2
from surerun_internal.v1.authority_pb2 import GetManifestResponse, GetTenantResponse
from surerun_kernel import authority as module
from surerun_kernel.authority import RemoteAuthority
from surerun_kernel.definitions.manifest import Manifest, TenantView
from surerun_kernel.errors import NotFound, Unavailable
from surerun_kernel.rpc.api import methods
from surerun_kernel.rpc.exchange import Exchange
from surerun_kernel.rpc.link import Link
from surerun_kernel.rpc.server import serving

MANIFEST = Manifest(app={"name": "app", "model": "fast"}, model={"name": "fast", "model": "m"}, tools={})


class Control:
    def __init__(self):
        self.revoked = set()
        self.asked = []
        self.away = False
        self.answering = asyncio.Event()
        self.answering.set()

    async def get_tenant(self, request):
        version, view = 1 + len(self.revoked), TenantView(revoked_keys=self.revoked).model_dump_json().encode()
        await self._hear(request)
        return GetTenantResponse(version=version, view=b"" if request.known_version == version else view)

    async def get_manifest(self, request):
        await self._hear(request)
        if request.tenant != "acme":
            raise NotFound("No such release.")
        return GetManifestResponse(manifest=MANIFEST.encode())

    def __getattr__(self, method):
        """The service's other methods, which no test calls."""

    async def _hear(self, request):
        self.asked.append(request)
        await self.answering.wait()
        if self.away:
            raise Unavailable("Away.")


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def control():
    return Control()


@pytest.fixture
async def authority(control, clock):
    with Claims() as claims:
        address = f"127.0.0.1:{claims.take_any()}"
        async with serving(address, Exchange("token", methods(authority_pb2, "AuthorityService", control))):
            link = Link("control", address, "token")
            yield RemoteAuthority(link)
            await link.close()


async def revoked(authority, **options):
    return (await authority.tenant("acme", **options)).revoked_keys


async def test_an_answer_serves_for_one_second_and_no_longer(authority, control, clock):
    await revoked(authority)
    control.revoked.add("key")

    clock.now = 0.999
    assert await revoked(authority) == set()
    clock.now = 1
    assert await revoked(authority) == {"key"}
    assert len(control.asked) == 2


async def test_the_second_counts_from_the_question_so_a_late_answer_serves_no_later_caller(authority, control, clock):
    control.answering.clear()
    earlier = asyncio.create_task(revoked(authority))
    await eventually(lambda: control.asked)
    control.revoked.add("key")
    clock.now = 1
    later = asyncio.create_task(revoked(authority))
    await asyncio.sleep(0)
    control.answering.set()

    assert (await earlier, await later) == (set(), {"key"})


async def test_a_stale_answer_is_never_used_while_control_is_away(authority, control, clock):
    await revoked(authority)
    control.away, clock.now = True, 1

    with pytest.raises(Unavailable):
        await revoked(authority)
    control.away = False
    assert await revoked(authority) == set()


async def test_callers_share_one_question_for_each_tenant(authority, control):
    await asyncio.gather(*(authority.tenant(tenant) for tenant in ["acme", "other"] * 20))

    assert sorted(request.tenant for request in control.asked) == ["acme", "other"]


async def test_a_view_that_has_not_changed_is_renewed_without_being_sent_again(authority, control, clock):
    view = await authority.tenant("acme")
    for clock.now in (1, 1.5):
        assert await authority.tenant("acme") is view

    assert [request.known_version for request in control.asked] == [0, 1]


async def test_a_caller_that_knows_of_a_newer_version_does_not_wait_out_the_second(authority, control):
    await revoked(authority)
    control.revoked.add("key")

    assert await revoked(authority, at_least=2) == {"key"}


async def test_a_version_that_control_does_not_have_is_not_asked_for_without_end(authority, control):
    with pytest.raises(Unavailable, match="version"):
        await asyncio.wait_for(revoked(authority, at_least=9), 10)

    assert len(control.asked) <= 2


async def test_a_manifest_is_fetched_once_and_kept_for_its_own_tenant_alone(authority, control, clock):
    first = await asyncio.gather(*(authority.manifest("acme", "release") for _ in range(3)))
    clock.now = 3600

    assert [*first, await authority.manifest("acme", "release")] == [MANIFEST] * 4
    assert len(control.asked) == 1
    with pytest.raises(NotFound):
        await authority.manifest("other", "release")
