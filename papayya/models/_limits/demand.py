"""Estimates what a request will count against each quota, from what earlier replies have reported."""

from papayya.models._limits.limit_headers import Quota
from papayya.models._protocols.readings import Reply, Request

Demand = dict[str, float]
"""An amount for each `Quota`."""

_TOKENS_PER_MEDIA = 1500
_FIRST_OUTPUT_TOKENS = 500
_AVERAGED_REPLIES = 20


class DemandEstimator:
    """Keeps running averages for one model. Any thread may use it, as a lost update does no harm."""

    def __init__(self) -> None:
        self._replies = 0
        self._bytes, self._input, self._uncached, self._output = 4.0, 1.0, 1.0, 0.0

    def estimate(self, request: Request, *, counts_reply_limit: bool) -> Demand:
        """`counts_reply_limit` is whether the provider charges the reply's limit, as OpenAI does."""
        size, limit = _size_of(request), request.reply_limit
        input, uncached = (size * each / self._bytes for each in (self._input, self._uncached))
        output = self._output if self._replies else _FIRST_OUTPUT_TOKENS
        output = output if limit is None else min(output, limit)
        at_arrival = input + output if limit is None else max(input, limit)
        return {
            Quota.REQUESTS: 1,
            Quota.TOKENS: at_arrival,
            Quota.PROJECT_TOKENS: at_arrival,
            Quota.INPUT_TOKENS: uncached,
            Quota.OUTPUT_TOKENS: output,
            Quota.TOTAL_TOKENS: uncached + output,
            Quota.OWN_REQUESTS: 1,
            Quota.OWN_TOKENS: max(input + output, at_arrival if counts_reply_limit else 0),
        }

    def least_tokens(self, request: Request, *, counts_reply_limit: bool) -> int:
        """The request's size in tokens, leaving out a reply whose length is not known."""
        input = _size_of(request) * self._input / self._bytes
        return round(max(input, (request.reply_limit or 0) if counts_reply_limit else 0))

    def learn(self, request: Request, reply: Reply) -> None:
        if reply.total_tokens is None:
            return
        self._replies += 1
        weight = 1 / min(self._replies, _AVERAGED_REPLIES)
        self._bytes += weight * (_size_of(request) - self._bytes)
        self._input += weight * (reply.input_tokens - self._input)
        self._uncached += weight * (reply.input_tokens - reply.cache_read_tokens - self._uncached)
        self._output += weight * (reply.output_tokens - self._output)


def _size_of(request: Request) -> int:
    """The request's length in bytes. An image or a file counts for far less than its encoding."""
    if media := sum(message.has_media for message in request.messages):
        return sum(len(message.text) for message in request.messages) + 4 * _TOKENS_PER_MEDIA * media
    return max(request.size, 1)
