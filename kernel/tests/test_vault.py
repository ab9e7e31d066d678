from pathlib import Path

import pytest

from surerun_internal.v1.gateways_pb2 import StoreCredentialRequest
from surerun_kernel import gateway
from surerun_kernel.database import Database
from surerun_kernel.gateway.refusals import Refusal
from surerun_kernel.gateway.vault import Vault
from surerun_kernel.migrations import migrate

KEY = "credential key"
SECRET = "sk-très-secret"


@pytest.fixture
async def database(module_postgres):
    async with Database(module_postgres.url("tool-gateway"), "tool-gateway") as database:
        async with database.dedicated() as connection:
            await migrate(connection, {"gateway": Path(gateway.__file__).parent / "sql"})
        await database.fetch("TRUNCATE credentials")
        yield database


@pytest.fixture
def vault(database):
    return Vault(database, KEY)


async def store(vault, secret=SECRET, tenant="acme"):
    return (await vault.store_credential(StoreCredentialRequest(tenant=tenant, secret=secret))).id


async def test_another_replica_reveals_a_credential_that_the_table_does_not_show(vault, database):
    name = await store(vault)

    assert await Vault(database, KEY).reveal("acme", name) == SECRET
    assert b"secret" not in (await database.first("SELECT sealed FROM credentials")).sealed


async def test_storing_again_changes_nothing_and_a_new_secret_leaves_the_old_version(vault, database):
    first, again, rotated = await store(vault), await store(vault), await store(vault, "sk-rotated")

    assert first == again
    assert [await vault.reveal("acme", name) for name in (first, rotated)] == [SECRET, "sk-rotated"]
    assert await database.first("SELECT count(*) FROM credentials") == (2,)


async def test_an_id_does_not_show_that_two_tenants_or_installations_share_a_secret(vault, database):
    names = {await store(vault), await store(vault, tenant="other"), await store(Vault(database, "another key"))}

    assert len(names) == 3


async def test_a_tenant_cannot_reveal_anothers_credential_even_when_it_is_cached(vault):
    name = await store(vault)
    await vault.reveal("acme", name)

    with pytest.raises(Refusal, match="not in this gateway's store") as refused:
        await vault.reveal("other", name)
    assert refused.value.failure.code == "credential_missing"


@pytest.mark.parametrize(
    ("change", "tenant"),
    [("tenant = 'other'", "other"), ("sealed = set_byte(sealed, 14, get_byte(sealed, 14) # 1)", "acme")],
)
async def test_a_row_that_was_moved_or_altered_does_not_open(vault, database, change, tenant):
    name = await store(vault)
    await database.fetch(f"UPDATE credentials SET {change}")

    with pytest.raises(Refusal):
        await vault.reveal(tenant, name)


async def test_after_the_key_has_changed_the_refusal_names_a_remedy_that_works(vault, database):
    name, rekeyed = await store(vault), Vault(database, "another key")

    with pytest.raises(Refusal, match=r"SURERUN_CREDENTIAL_KEY\. Apply the definition again"):
        await rekeyed.reveal("acme", name)
    assert await rekeyed.reveal("acme", await store(rekeyed)) == SECRET
