"""The rest of the last block, under each family's own loop or rule."""

from dataclasses import replace

import pytest

from tests.support.checkpoints import MASK, random_prompt
from tests.support.engines import make_engine, request, run
from tests.support.ways import OWN_WAYS

WAYS = OWN_WAYS | {"full attention": ("llada", {"rule": "threshold", "block_length": 8})}


@pytest.mark.parametrize("way", WAYS)
def test_a_tail_has_no_masks_and_changes_no_token_of_the_answer(way):
    name, settings = WAYS[way]
    driver = make_engine(name)
    asked = request(random_prompt(9), 16, logprobs=True, temperature=1.0, **settings)
    [whole] = run(driver, [asked])
    asked = replace(asked, stop_ids=frozenset([whole[1]]))
    [expected] = run(driver, [asked])

    driver.add(replace(asked, return_tail=True))
    updates = []
    while not driver.idle:
        updates += driver.step()
    assert [each for update in updates for each in update.token_ids] == expected
    [tail] = [update.tail for update in updates if update.tail]
    assert len(tail.token_ids) == len(tail.logprobs) == len(tail.fixed_at)
    assert MASK not in tail.token_ids or way == "canvas"  # That loop has no mask.
    assert (expected + tail.token_ids)[:16] == whole[: len(expected) + len(tail.token_ids)]
    assert tail.token_ids or way == "speculative"
