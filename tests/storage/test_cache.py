from rlrecord.storage.cache import BoundedCache


def test_the_least_recently_used_value_goes_first():
    cache = BoundedCache(10)
    cache.put("a", 1, 4)
    cache.put("b", 2, 4)
    cache.get("a")
    cache.put("c", 3, 4)
    assert [cache.get(key) for key in "abc"] == [1, None, 3]


def test_a_replaced_value_counts_once_and_one_over_the_limit_is_not_kept():
    cache = BoundedCache(10)
    cache.put("a", 1, 4)
    for size in range(7):
        cache.put("b", size, size)
    assert [cache.get(key) for key in "ab"] == [1, 6]
    cache.put("c", 3, 11)
    assert cache.get("c") is None
