from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from demask.requests import generate_request
from demask.v1.shard_pb2 import ShardGenerateRequest
from demask_common.settings import Settings
from demask_common.work import outstanding_work
from demask_router.balancing import Balancer, affinity_of
from tests.support.servers import user


def test_a_chat_keeps_its_affinity_as_it_grows_and_other_chats_have_their_own():
    def affinity(*turns):
        chat = [{"role": "system", "content": "Be brief."}, *turns]
        return affinity_of(generate_request(chat, {}), ShardGenerateRequest(prompt_ids=[1] * 100))

    assert affinity(*user("a")) == affinity(
        *user("a"), {"role": "assistant", "content": "b"}, *user("c")
    )
    assert affinity(*user("a")) != affinity(*user("z"))


def test_each_salt_has_an_affinity_of_its_own():
    def affinity(salt):
        request = generate_request([1] * 100, {"cache_salt": salt})
        return affinity_of(request, ShardGenerateRequest(prompt_ids=[1] * 100, cache_salt=salt))

    assert affinity("a") == affinity("a")
    assert affinity("") == affinity(None)
    assert len({affinity("a"), affinity("b"), affinity("")}) == 3


@given(
    prompt_tokens=st.integers(64, 8000),
    max_tokens=st.integers(1, 2000),
    affinity=st.binary(min_size=1),
)
def test_forty_requests_with_one_prefix_give_none_of_four_shards_more_than_fifteen(
    prompt_tokens, max_tokens, affinity
):
    work = outstanding_work(
        "block_diffusion", Settings(), prompt_tokens=prompt_tokens, max_tokens=max_tokens
    )
    shards = [
        SimpleNamespace(address=f"shard-{n}:1", work=0, requests=0, work_of=lambda _: work)
        for n in range(4)
    ]
    request = ShardGenerateRequest(prompt_ids=[1] * prompt_tokens, max_tokens=max_tokens)
    for _ in range(40):
        shard = Balancer("least-work").choose(shards, request, affinity)
        shard.work += work
        shard.requests += 1
    assert max(shard.requests for shard in shards) <= 15
