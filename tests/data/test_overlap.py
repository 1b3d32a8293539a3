from silotune.data.overlap import shared_records
from silotune.data.record import Record, Turn


def notes(*texts):
    return [Record(row, f"row {row + 1}", text) for row, text in enumerate(texts)]


def owned(*pairs):
    return [Record(row, unit, text) for row, (unit, text) in enumerate(pairs)]


def test_distinct_records_are_counted_for_exactly_their_sites():
    sites = {"c": notes("all", "x", ""), "b": notes("all", "two", "too", " "), "a": notes("all", "two", "two", "too")}
    assert shared_records(sites) == {("a", "b"): 2, ("a", "b", "c"): 1}


def test_unicode_form_case_and_spacing_are_ignored():
    assert shared_records({"a": notes("Café  \ufb01t\n"), "b": notes("CAFE\u0301\u00a0fit")}) == {("a", "b"): 1}


def test_both_texts_of_a_pair_count():
    assert shared_records({"a": [Record(0, "u", "same", "one")], "b": [Record(0, "u", "same", "two")]}) == {}


def test_conversations_match_by_their_user_turns():
    def chat(question, answer):
        return [Record(0, "u", turns=(Turn("system", answer), Turn("user", question), Turn("assistant", answer)))]

    assert shared_records({"a": chat("why", "x"), "b": chat("Why", "y"), "c": chat("how", "x")}) == {("a", "b"): 1}


def test_units_match_only_between_sites_that_name_them_alike():
    sites = {"a": owned(("P1", "one"), ("P1", "two")), "b": owned(("p1 ", "three")), "c": owned(("P1", "four"))}
    assert shared_records(sites) == {}
    assert shared_records(sites, by_unit=["a", "b"]) == {("a", "b"): 1}


def test_a_unit_counts_once_and_takes_in_matches_by_text():
    sites = {"a": owned(("p", "one"), ("p", "two")), "b": owned(("q", "one"), ("q", "two")), "c": notes("two")}
    assert shared_records(sites, by_unit=["a", "b"]) == {("a", "b", "c"): 1}


def test_a_stock_phrase_does_not_merge_patients():
    records = owned(("p", "no change"), ("q", "no change"))
    assert shared_records({"a": records, "b": records}, by_unit=["a", "b"]) == {("a", "b"): 2}
