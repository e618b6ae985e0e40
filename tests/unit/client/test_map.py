"""`map` on a checkpoint store."""

import pytest

import papayya


def test_map_warns_of_rows_given_to_a_function_of_text(store):
    def size(text: str):
        return len(text)

    with pytest.warns(UserWarning, match=r"Map over \(row\['text'\]"):
        assert papayya.map(size, [{"text": "abc"}], store=store) == [1]


@pytest.mark.parametrize(
    ("options", "error", "says"),
    [
        ({"concurrency": 0}, ValueError, "concurrency must be a whole number, 1 or more, not 0"),
        ({"concurrency": True}, ValueError, "concurrency must be a whole number"),
        ({"on_error": "skip"}, ValueError, "on_error must be 'raise' or 'continue', not 'skip'"),
        ({"workers": 2}, TypeError, "map has no option 'workers'.*on_error"),
        ({"item_id": "id"}, TypeError, "item_id takes a function"),
        ({"run_id": ""}, ValueError, "run_id"),
        ({"budget_usd": 1}, ValueError, "cannot be used with store="),
    ],
)
def test_a_bad_option_is_refused(options, error, says):
    with pytest.raises(error, match=says):
        papayya.map(len, ["a"], store=papayya.durable.MemoryStore(), **options)
