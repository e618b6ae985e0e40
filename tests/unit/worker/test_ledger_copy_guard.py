"""Which uses of a SQLite ledger count as a second copy."""

import pytest

from papayya.errors import SetupError
from papayya.worker._upkeep.ledger_copy_guard import refuse_a_second_copy


def test_two_copies_of_a_ledger_cannot_share_a_task_queue(tmp_path):
    def use(path, namespace="default"):
        refuse_a_second_copy(str(tmp_path), path, "127.0.0.1:7233", namespace, "papayya")

    original, copy, link = (tmp_path / name for name in ("original.db", "copy.db", "link.db"))
    for path in (original, copy):
        path.touch()
    link.symlink_to(original)
    use(original)
    use(link)
    use(copy, "another")
    with pytest.raises(SetupError, match=r"copy\.db and .*original\.db are copies.*TEMPORAL_NAMESPACE"):
        use(copy)
    use(original.rename(tmp_path / "moved.db"))
