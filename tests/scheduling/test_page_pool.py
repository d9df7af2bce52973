from hypothesis import given
from hypothesis import strategies as st

from demask_shard.scheduling.page_pool import PagePool


def test_the_least_recently_used_page_goes_first():
    pool = PagePool(3)
    for key in "abc":
        pages = pool.take(1)
        pool.publish(key, pages[0])
        pool.release(pages)
    pool.add_holder([pool.find("a")])
    pool.release([pool.find("a")])
    pool.take(1)
    assert [pool.find(key) is not None for key in "abc"] == [True, False, True]


@given(st.lists(st.sampled_from("abcdefghij") | st.integers(0, 9), max_size=60))
def test_a_page_that_is_found_holds_what_was_published_and_a_held_page_is_never_overwritten(
    actions,
):
    """A letter asks for the page of that key, and a number lets go of a page."""
    pool, content, held = PagePool(5), {}, []
    for action in actions:
        if isinstance(action, int):
            if held:
                pool.release([held.pop(action % len(held))[1]])
        elif (page := pool.find(action)) is not None:
            pool.add_holder([page])
            held.append((action, page))
        elif pool.free:
            [page] = pool.take(1)
            content[page] = action
            pool.publish(action, page)
            held.append((action, page))
        assert all(content[page] == key for key, page in held)
        assert pool.free == 5 - len({page for _, page in held})
