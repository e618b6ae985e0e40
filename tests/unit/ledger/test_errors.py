"""The ledger's errors are `PapayyaAPIError`s with the status that programs expect."""

import pickle
import threading

import pytest
from memory_ledger import lease_of
from servers import free_port

import papayya
from papayya import errors
from papayya._ledger.commands import replays
from papayya._ledger.ledger import Ledger
from papayya._ledger.rows import item_rows, run_rows
from papayya._statuses import ItemStatus


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (errors.BadArgument("No."), 400),
        (errors.UnknownItem("a"), 404),
        (errors.UnknownRun("a"), 404),
        (errors.ItemBusy("No."), 409),
        (errors.CallsNotStored(), 409),
        (errors.ItemWorked("a"), 409),
        (errors.CapReached("a", 2.5).with_remedy("Raise it."), 409),
    ],
)
def test_each_error_has_its_status_and_survives_pickling(error, status):
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, papayya.PapayyaAPIError) and copy.status == status
    assert (type(copy), str(copy), vars(copy)) == (type(error), error.message, vars(error))


def test_a_higher_layer_replaces_the_remedy():
    error = errors.ItemWorked("a").with_remedy("Use force=True.").with_remedy("Use --force.")
    assert str(error) == "Item 'a' worked. Use --force."


def test_the_ledger_raises_errors_with_fields(ledger):
    with pytest.raises(errors.UnknownItem) as unknown:
        ledger.run(item_rows.lock, "a")
    assert unknown.value.item_id == "a"
    with pytest.raises(errors.UnknownRun):
        ledger.run(run_rows.lock, "a")

    ledger.submit("a")
    with pytest.raises(errors.WrongState, match="Wait for it to finish"):
        ledger.run(replays.replay, "a", task_queue="queue")
    ledger.release(lease_of(ledger.claim("a")), ItemStatus.COMPLETED)
    with pytest.raises(errors.ItemWorked, match=r"^Item 'a' worked\.$"):
        ledger.run(replays.replay, "a", task_queue="queue")
    with pytest.raises(errors.BadArgument, match="has no step 'nowhere'"):
        ledger.run(replays.replay, "a", task_queue="queue", force=True, from_step="nowhere")


def test_a_failed_item_gives_the_type_of_its_error(ledger):
    ledger.submit("a")
    assert ledger.get("a").error_type is None
    row = ledger.release(lease_of(ledger.claim("a")), ItemStatus.FAILED, reason="InputError: field: missing")
    assert row.error_type == "InputError"


def test_a_busy_item_has_only_its_message_as_its_argument():
    assert errors.ItemBusy("No.").args == ("No.",)


def test_failing_to_reach_postgres_leaves_no_thread_behind():
    url = f"postgresql://me@127.0.0.1:{free_port()}/none"

    def threads_after_a_try():
        with pytest.raises(errors.SetupError):
            Ledger.open(url)
        return sum(each.name.startswith("papayya-postgres") for each in threading.enumerate())

    assert threads_after_a_try() == threads_after_a_try()
