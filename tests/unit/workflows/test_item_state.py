"""How reports from several attempts change what the item workflow knows."""

from papayya.workflows.item_state import ItemState
from papayya.workflows.messages import ItemSnapshot, Report, StepRequest, Totals


def report(revision, host, label="", *, epoch=2, status="running"):
    steps = [StepRequest(number=1, label=label, name=label)] if host else []
    snapshot = ItemSnapshot(revision=revision, epoch=epoch, status=status, host=host)
    return Report(epoch=epoch, number=1, steps=steps, snapshot=snapshot, totals=Totals(steps=len(label)))


def labels(state):
    return [request.label for request in state.requests]


def test_a_new_attempt_replaces_the_requests_and_the_old_one_is_then_ignored():
    state = ItemState()
    state.apply_report(report(1, "first", "old", epoch=1))
    state.apply_report(report(3, "second", "newer"))
    state.apply_report(report(2, "first", "from the old attempt", epoch=1))

    assert (labels(state), state.snapshot.host, state.totals.steps) == (["newer"], "second", 5)


def test_an_attempt_is_forgotten_if_a_restored_ledger_gives_its_epoch_out_again():
    state = ItemState()
    state.apply_report(report(4, "first", "before the restore"))
    state.apply_report(report(5, None))
    state.apply_report(report(6, "first", "the same attempt again"))
    assert labels(state) == ["before the restore"]

    state.apply_report(report(7, "second", "after"))
    assert (labels(state), state.totals.steps) == (["after"], 5)


def test_activities_are_obsolete_once_the_host_changes_or_an_unhosted_item_does():
    state = ItemState()
    reports = [
        (report(1, "first"), True),
        (report(1, "first"), False),
        (report(2, "first", status="quarantine"), False),
        (report(3, None, status="quarantine"), True),
        (report(4, None, status="queued"), True),
        (report(3, None, status="quarantine"), False),
        (report(5, "second", epoch=3), True),
        (report(6, None, epoch=3, status="completed"), False),
    ]
    assert [state.apply_report(each) for each, _ in reports] == [obsolete for _, obsolete in reports]
