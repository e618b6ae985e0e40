"""Odd text survives the ledger, and a value that cannot be stored fails cleanly."""

import threading
import uuid

import pytest

import papayya


def test_any_text_survives_in_labels_keys_and_errors(client):
    odd = f"{uuid.uuid4()} \0 \ud800 \uffff0041 '; DROP TABLE papayya_items; -- %_"
    item = client.item("job", item_id=odd, partition_key=odd, metadata={odd: odd})
    item.step(odd, lambda: papayya.mark_degraded(odd) or odd)()
    item.fail(odd)

    record, [step] = client.items.get(odd), client.items.steps(item.id)
    assert (record["item_id"], record["partition_key"], record["error"]) == (odd,) * 3
    assert (step["label"], step["outcome_reason"], step["result"], step["metadata"]) == (
        odd,
        odd,
        odd,
        {odd: odd},
    )
    assert [found["id"] for found in client.items.list(item_id_prefix=odd[:-1], partition_key=odd)] == [
        item.id
    ]


def cycle():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("make", "says"),
    [
        (lambda: {"lock": threading.Lock()}, "holds a value of type _thread.lock"),
        (lambda: (n for n in range(3)), "is a value of type builtins.generator"),
        (cycle, "contains itself"),
        (lambda: "x" * (129 * 2**20), "over the limit of 128 MiB"),
    ],
)
def test_a_result_that_cannot_be_stored_fails_once(here, make, says):
    calls, client = [], papayya.Papayya()
    with pytest.raises(papayya.PapayyaError, match=f"step 'bad'.*{says}"), client.item("job") as item:
        item.step("good", lambda: 1)()
        item.step("bad", lambda: calls.append(1) or make(), retries=3)()

    assert calls == [1]
    assert [step["outcome_status"] for step in client.items.steps(item.id)] == ["ok", "failed"]


def test_an_output_that_cannot_be_stored_leaves_the_handle_usable(here):
    item = papayya.Papayya().item("job")
    with pytest.raises(papayya.PapayyaError, match="The item's output cannot be stored"):
        item.complete(threading.Lock())

    assert item.complete("plain").status == "completed"
