"""Reads two runs a page at a time, and compares them."""

from papayya.client._queries import row_pairs, run_diff
from papayya.client.resources.base import Resource

_PAGE = 250


class RunComparer(Resource):
    async def compare(
        self, a: str, b: str, expected: str | None, field: str | None, shown: range
    ) -> run_diff.RunDiff:
        one, other = [await self._read(run_diff.describe_run, id) for id in (a, b)]
        keys = [await self._read(row_pairs.keys_of, id) for id in (a, b)]
        pairs, comparison = row_pairs.pair_up(*keys), run_diff.Comparison(one, other, expected, field, shown)
        # Where one run replays the other, the original's own result is the one to compare with.
        is_replay = a != b and await self._read(row_pairs.are_replays, a, b)
        for start in range(0, len(pairs), _PAGE):
            page = pairs[start : start + _PAGE]
            ids = [row.id for pair in page for row in pair]
            found = await self._read(row_pairs.read, ids, with_replays=not is_replay)
            for first, second in page:
                if first.id in found and second.id in found:
                    is_same = first.fingerprint == second.fingerprint
                    comparison.add(found[first.id], found[second.id], has_same_input=is_same)
        left_a, left_b = one["item_count"] - len(pairs), other["item_count"] - len(pairs)
        # A row that has not started has no key to pair it by, so it may be any that the other run has left.
        unstarted = min(left_a, left_b, one["item_count"] + other["item_count"] - sum(map(len, keys)))
        return comparison.result(left_a - unstarted, left_b - unstarted, unstarted)
