import re
from collections import Counter

import pytest

from silotune.data.partition import hold_out, partition, take_units
from silotune.data.record import Record
from silotune.errors import InputError
from silotune.io.mistakes import NAME_PATTERN
from silotune.schema.columns import Split


def patients(count, prefix="p", rows=2):
    return [Record(row, f"{prefix}{row % count}", label=row % count % 2) for row in range(count * rows)]


def rows(count):
    return [Record(row, f"row {row + 1}", label=row % 2) for row in range(count)]


def split(**keys):
    return Split(train="all.csv", **keys)


def by_ward(train_values, test_values=(), train=None, **keys):
    train, test = train or rows(len(train_values)), rows(len(test_values))
    how = split(method="column", column="ward", **keys)
    return partition(train, test, how, 0, train_values=train_values, test_values=test_values)


@pytest.mark.parametrize("method", ["even", "dirichlet"])
def test_every_row_goes_to_one_site_with_its_unit_in_both_files(method):
    train, test = patients(60), patients(90, rows=1)
    sites = partition(train, test, split(method=method), 0)
    assert list(sites) == ["site-1", "site-2", "site-3"]
    assert sorted(row for own, _ in sites.values() for row in own) == list(range(120))
    assert sorted(row for _, own in sites.values() for row in own) == list(range(90))
    units = [{train[row].unit for row in a} | {test[row].unit for row in b} for a, b in sites.values()]
    assert sum(map(len, units)) == 90
    assert sites == partition(train, test, split(method=method), 0) != partition(train, test, split(method=method), 1)


def test_even_deals_units_and_returns_row_numbers():
    sites = partition(rows(111)[100:], rows(4), split(), 0)
    assert [(len(train), len(test)) for train, test in sites.values()] == [(4, 2), (4, 1), (3, 1)]
    assert min(row for train, _ in sites.values() for row in train) == 100


def test_dirichlet_skews_by_alpha_and_deals_the_test_file_alike():
    def positive_rates(alpha):
        sites = partition(rows(2000), rows(500), split(method="dirichlet", alpha=alpha, sites=4), 0)
        for train, test in sites.values():
            in_train, in_test = Counter(row % 2 for row in train), Counter(row % 2 for row in test)
            assert all(abs(in_train[label] / 4 - in_test[label]) <= 1.25 for label in (0, 1))
        return [sum(row % 2 for row in train) / len(train) for train, _ in sites.values()]

    assert positive_rates(1000) == pytest.approx([0.5] * 4, abs=0.05)
    skewed = positive_rates(0.1)
    assert max(skewed) - min(skewed) > 0.7


def test_dirichlet_redraws_until_no_site_is_empty():
    for seed in range(20):
        sites = partition(patients(30), patients(20, "t"), split(method="dirichlet", alpha=0.2, sites=5), seed)
        assert all(train and test for train, test in sites.values())


@pytest.mark.parametrize(
    ("train", "keys", "message"),
    [
        ([], {}, "all.csv has no rows"),
        (patients(2), {}, "2 units, too few for 3 sites"),
        ([Record(row, str(row), flags=(1,)) for row in range(9)], {"method": "dirichlet"}, "one label for each row"),
        (patients(20), {"method": "dirichlet", "alpha": 1e-6, "sites": 10}, "Raise `alpha`"),
        (patients(20), {"method": "column"}, "needs `column`"),
    ],
)
def test_impossible_splits_are_refused(train, keys, message):
    with pytest.raises(InputError, match=message):
        partition(train, [], split(**keys), 0)


def test_column_gives_a_site_for_each_value_with_a_safe_name():
    sites = by_ward(["St Anne's", "../east", "St Anne's", "x" * 80], ["../east"])
    assert sites == {"east": ([1], [0]), "St-Anne-s": ([0, 2], []), "x" * 64: ([3], [])}
    assert all(re.fullmatch(NAME_PATTERN, name) for name in sites)


def test_column_groups():
    sites = by_ward(["a", "b", "c"], ["c", "a"], groups={"west": ["a", "b"], "east": ["c"]})
    assert sites == {"west": ([0, 1], [1]), "east": ([2], [0])}


@pytest.mark.parametrize(
    ("train_values", "keys", "message"),
    [
        (["a", "b"], {"groups": {"west": ["a"]}}, "'b' of column 'ward' is in no group"),
        (["a"], {"groups": {"west": ["a"], "east": ["a"]}}, "'a' is in both 'west' and 'east'"),
        (["a"], {"groups": {"west": ["a"], "east": ["z"]}}, "'east' would be empty: it takes 'z'"),
        (["a"], {"test_values": ["b"]}, "'b' would be empty"),
        (["a", "b"], {"train": patients(1)}, "'p0' has rows at both 'a' and 'b'"),
        (["a b", "A/b"], {}, "'a b' and 'A/b' give the same site name"),
        (["a", ""], {}, "'' gives no site name"),
    ],
)
def test_column_mistakes_are_named(train_values, keys, message):
    with pytest.raises(InputError, match=message):
        by_ward(train_values, **keys)


def test_hold_out_takes_whole_units_each_on_its_own_account():
    records = patients(2000)
    kept, held = hold_out(records, 0.2, 0)
    assert len(kept) + len(held) == 4000
    assert len(held) == pytest.approx(800, abs=120)
    assert not {record.unit for record in kept} & {record.unit for record in held}
    assert hold_out(records[:100], 0.2, 0)[1] == [record for record in held if record.row < 100]
    assert hold_out(records, 0.2, 1)[1] != held
    assert hold_out(records, 0, 0) == (records, [])


def test_take_units_gives_nested_subsets_of_whole_units():
    records = patients(50)
    taken = take_units(records, 10, 0)
    assert list(Counter(record.unit for record in taken).values()) == [2] * 10
    assert set(taken) < set(take_units(records, 20, 0))
    assert taken != take_units(records, 10, 1)
    assert take_units(records, 99, 0) == records


def test_a_split_by_column_has_the_same_limit_on_sites():
    wards = [f"w{number}" for number in range(1001)]
    assert len(by_ward(wards[:1000])) == 1000
    assert len(by_ward(wards, groups={"first": wards[:500], "second": wards[500:]})) == 2
    with pytest.raises(InputError, match="makes 1,001 sites, above the limit of 1,000"):
        by_ward(wards)
