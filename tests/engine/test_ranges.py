from hypothesis import given
from hypothesis import strategies as st

from demask.v1.shard_pb2 import RemoteMemory
from demask_shard.running.ranges import Pages, paired_ranges

PAGE_BYTES = [2, 3]
THEIRS, OURS = RemoteMemory(addresses=[1000, 2000], gpu=0), RemoteMemory(addresses=[3000, 4000])


def each_byte(ranges):
    pairs = zip(ranges.addresses.tolist(), ranges.sizes.tolist(), strict=True)
    return [address + offset for address, size in pairs for offset in range(size)]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=12))
def test_merged_ranges_pair_the_same_bytes_as_single_pages(pairs):
    sides = [
        Pages(memory, numbers)
        for memory, numbers in zip((THEIRS, OURS), zip(*pairs, strict=True), strict=True)
    ]
    ranges = paired_ranges(*sides, PAGE_BYTES)
    assert ranges[0].sizes.tolist() == ranges[1].sizes.tolist()
    for (memory, numbers), merged in zip(sides, ranges, strict=True):
        assert each_byte(merged) == [
            base + number * size + offset
            for base, size in zip(memory.addresses, PAGE_BYTES, strict=True)
            for number in numbers
            for offset in range(size)
        ]


def test_a_run_of_pages_is_one_range_for_each_array():
    theirs, ours = paired_ranges(Pages(THEIRS, range(5, 9)), Pages(OURS, range(4)), PAGE_BYTES)
    assert (theirs.sizes.tolist(), theirs.gpu, ours.gpu) == ([8, 12], 0, None)
