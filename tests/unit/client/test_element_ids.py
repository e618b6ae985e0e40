"""Which elements of two passes over a run get the same item."""

import threading

import pytest

from papayya.client._local_runs.element_ids import ElementIdentifier


def ids(values, key_of=None, run_id="run"):
    identifier = ElementIdentifier(run_id)
    elements = identifier.of_values(values, key_of, None, may_continue=True, has_item=lambda id: False)
    return [each.id for each in elements]


def test_an_id_follows_the_content_and_the_run_but_not_the_position():
    assert ids(["a", "b"]) == ids(["b", "a"])[::-1]
    assert not set(ids(["a", "b"])) & set(ids(["a", "b"], run_id="other"))


def test_repeated_elements_get_ids_in_order():
    assert len(set(ids([7, 7, 7]))) == 3 and ids([7, 7, 7])[:2] == ids([7, 7])


def test_an_edited_element_with_the_same_key_is_another_item():
    [before], [after] = (ids([{"id": 1, "text": text}], lambda row: row["id"]) for text in "ab")
    assert before != after


def test_an_unreadable_part_is_harmless_only_if_the_elements_share_it():
    lock = threading.Lock()
    assert ids([(1, lock), (2, lock)]) == ids([(1, lock), (2, lock)])
    with pytest.warns(UserWarning, match="cannot be recognised"):
        first, second = (ids([iter("a"), iter("b")]) for _ in range(2))
    assert not set(first) & set(second)
