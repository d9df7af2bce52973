"""The file of tenants, and the arithmetic of their limits."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from demask import DemaskError
from demask.v1.inference_pb2 import ModelInfo
from demask.v1.shard_pb2 import ShardGenerateRequest
from demask_common.errors import StartupError
from demask_common.security import Credentials, SecurityOptions
from demask_common.tenants import UNNAMED, Tenant, read_tenants
from demask_router.tenancy import Account, apply_terms

FILE = """\
# The search team
["zoë@example.com"]
keys = ["sk-1", " sk-2 "]
tokens_per_minute = 60_000  # a thousand a second

[bob]
keys = ["sk-3"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "tenants").write_text(FILE, encoding=encoding, newline=newline)
    zoe = Tenant("zoë@example.com", tokens_per_minute=60_000)
    assert read_tenants(tmp_path / "tenants") == {"sk-1": zoe, "sk-2": zoe, "sk-3": Tenant("bob")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no tenant"),
        ("sk-secret", "not TOML"),
        ('keys = ["sk-secret"]', "after a tenant's heading"),
        ('[a]\nkeys = "sk-secret"', "a needs a list of keys"),
        ('[a]\nkeys = ["sk-secret", ""]', "printable ASCII"),
        ('[a]\nkeys = ["sk-secret"]\n[b]\nkeys = ["sk-secret"]', "b and a have a key in common"),
        ('[a]\nkeys = ["sk-secret"]\nmax_inflight = 1', "unknown entry 'max_inflight'"),
        ('[a]\nkeys = ["sk-secret"]\nmax_in_flight = 0', "max_in_flight of a must be"),
        ('[a]\nkeys = ["sk-secret"]\nmin_priority = true', "min_priority of a must be"),
        ('[a]\nkeys = ["sk-secret"]\nprivate_cache = "no"', "true or false"),
        ('[a.b]\nkeys = ["sk-secret"]', "needs quotes"),
        ('["a\\nb"]\nkeys = ["sk-secret"]', "must begin with a letter"),
        ('[a]\nsk-secret = "a"', "has an unknown entry; these"),
        ('[a]\nkeys = ["sk-secret,sk-2"]', "has a comma"),
        ('[a@b.org]\nkeys = ["sk-secret"]', "A name needs quotes"),
        ('[unnamed]\nkeys = ["sk-secret"]', "is kept for"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_and_without_its_keys(tmp_path, text, cause):
    (tmp_path / "tenants").write_text(text)
    with pytest.raises(StartupError, match=cause) as raised:
        read_tenants(tmp_path / "tenants")
    assert "sk-secret" not in str(raised.value)


def test_plain_keys_work_beside_tenants_but_none_may_be_both(tmp_path):
    (tmp_path / "tenants").write_text(FILE, encoding="utf-8")
    keys, _ = SecurityOptions(api_key="plain").keys(tmp_path / "tenants")
    assert (keys.owner("Bearer plain"), keys.owner("Bearer sk-3")) == (UNNAMED, Tenant("bob"))
    with pytest.raises(StartupError, match="a key of the tenant bob is also in --api-key"):
        SecurityOptions(api_key="sk-3").keys(tmp_path / "tenants")


def test_suspending_the_last_tenant_lets_nobody_in(tmp_path):
    (tmp_path / "tenants").write_text("[a]\nkeys = []")
    with pytest.raises(DemaskError, match="missing or wrong"):
        Credentials(SecurityOptions(), tmp_path / "tenants").tenant_of("")


@given(
    limit=st.integers(1, 100_000),
    calls=st.lists(st.tuples(st.floats(0, 90), st.integers(1, 50_000)), min_size=1, max_size=30),
)
def test_a_tenant_keeps_to_its_rate_and_is_let_in_when_it_was_told(limit, calls):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    tenant, used = Tenant("a", tokens_per_minute=limit), 0
    with patch("demask_router.tenancy.time", clock):
        account = Account()
        for pause, tokens in calls:
            clock.now += pause
            try:
                account.check_tokens(tenant)
            except DemaskError as refusal:
                clock.now += refusal.retry_after + 0.001
                account.check_tokens(tenant)
            assert used < limit + limit * clock.now / 60
            account.draw(tenant, tokens)
            used += tokens


def test_a_request_without_a_priority_gets_the_tenants():
    request = ShardGenerateRequest()
    apply_terms(Tenant("a", min_priority=5), request, ModelInfo(has_priority=True))
    assert request.priority == 5


def test_no_salt_that_a_caller_sends_reaches_a_private_cache():
    def salt(tenant, given):
        request = ShardGenerateRequest(cache_salt=given)
        apply_terms(tenant, request, ModelInfo())
        return request.cache_salt

    private = salt(Tenant("a", private_cache=True), "")
    for other in (UNNAMED, Tenant("b"), Tenant("b", private_cache=True)):
        assert private not in {salt(other, given) for given in ("", "a", "a\n", private)}
