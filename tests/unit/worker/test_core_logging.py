"""Which warnings of Temporal's native core a user sees."""

from papayya.worker.temporal_connection import _core_logging


def test_only_warnings_that_need_no_action_are_left_out(caplog):
    log = _core_logging().forwarding.logger
    log.warning("Activity not found on completion.")
    log.warning("[TMPRL1104] Workflow task duration exceeded 5 seconds.")
    log.warning("Eager workflow task rejected by worker. {'details': 'channel closed'}")
    log.warning("Failing workflow task")

    assert caplog.messages == ["Failing workflow task"]
