"""Rate limits as providers enforce and report them. The fake provider and the simulations share these."""

import datetime
import math
import threading
import time


class Bucket:
    """It refills continuously, and holds `window` seconds' worth."""

    def __init__(self, per_minute, window, clock):
        self.per_minute, self._window, self._clock = per_minute, window, clock
        self._level, self._at = math.inf, clock()
        self.used = []
        """The time and the amount of each use."""

    @property
    def capacity(self):
        return self.per_minute * self._window / 60

    @property
    def level(self):
        now = self._clock()
        self._level, self._at = min(self._level + (now - self._at) * self.per_minute / 60, self.capacity), now
        return self._level

    def seconds_until(self, amount):
        return max(min(amount, self.capacity) - self.level, 0) * 60 / self.per_minute

    def take(self, amount):
        self._level = self.level - amount
        self.used.append((self._at, amount))

    def used_between(self, start, end):
        return sum(amount for at, amount in self.used if start <= at < end)


class TooSoon(Exception):
    def __init__(self, body, headers):
        self.body, self.headers = body, headers


class Limits:
    """`per_minute` has a limit for each bucket. With `window`, each is also enforced over so many seconds."""

    def __init__(self, clock=time.monotonic, window=None, **per_minute):
        self._clock, self._lock = clock, threading.RLock()
        self.buckets = {name: Bucket(limit, 60, clock) for name, limit in per_minute.items()}
        self._short = {name: Bucket(limit, window, clock) for name, limit in per_minute.items() if window}
        self.accepted, self.refused = [], []
        """The time of each request."""

    def set(self, **per_minute):
        with self._lock:
            for name, bucket in [*self.buckets.items(), *self._short.items()]:
                bucket.take(0)
                bucket.per_minute = per_minute.get(name, bucket.per_minute)

    def arrive(self, tokens_in, limit):
        """Charge a request. Returns the headers of its response, or raises `TooSoon`."""
        with self._lock:
            needed = self.needs(tokens_in, limit)
            for name, bucket in [*self.buckets.items(), *self._short.items()]:
                amount = needed[name]
                if (seconds := bucket.seconds_until(max(amount, 1))) or amount > bucket.per_minute:
                    self.refused.append(self._clock())
                    raise self.refusal(name, amount, seconds)
            self.accepted.append(self._clock())
            self._take(needed)
            return self.headers()

    def leave(self, tokens_out):
        """Charge a reply. Returns headers that replace those of `arrive`."""
        return {}

    def refused_share(self, start, end=math.inf):
        accepted, refused = (sum(start <= at < end for at in each) for each in (self.accepted, self.refused))
        return refused / max(accepted + refused, 1)

    def _take(self, amounts):
        for name, bucket in [*self.buckets.items(), *self._short.items()]:
            bucket.take(amounts.get(name, 0))


class OpenAILimits(Limits):
    """It has `requests` and `tokens`. A request counts its reply limit or its size, and counts if refused."""

    combine = staticmethod(max)

    def needs(self, tokens_in, limit):
        return {"requests": 1, "tokens": self.combine([tokens_in, limit or 0])}

    def headers(self):
        stated = {}
        for name, bucket in self.buckets.items():
            minutes, seconds = divmod(bucket.seconds_until(math.inf), 60)
            stated[f"x-ratelimit-limit-{name}"] = str(bucket.per_minute)
            stated[f"x-ratelimit-remaining-{name}"] = str(max(int(bucket.level), 0))
            stated[f"x-ratelimit-reset-{name}"] = f"{minutes:.0f}m" * (minutes > 0) + f"{seconds:.3f}s"
        return stated

    def refusal(self, name, amount, seconds):
        if "requests" in self.buckets and self.buckets["requests"].level >= 1:
            self.buckets["requests"].take(1)
        limit = self.buckets[name].per_minute
        figures = f"on {name} per min: Limit {limit}, Requested {amount}."
        message = f"Rate limit reached {figures} Please try again in {seconds * 1000:.0f}ms."
        if amount > limit:
            message = f"Request too large {figures} The input or output tokens must be reduced."
        return TooSoon(
            {"error": {"message": message, "type": name, "code": "rate_limit_exceeded"}}, self.headers()
        )


class AnthropicLimits(Limits):
    """It has `requests`, `input` and `output`. Output counts once it is generated, and its limit never."""

    def needs(self, tokens_in, limit):
        return {"requests": 1, "input": tokens_in, "output": 0}

    def leave(self, tokens_out):
        with self._lock:
            self._take({"output": tokens_out})
            return self.headers()

    def headers(self):
        named = {
            name if name == "requests" else f"{name}-tokens": each for name, each in self.buckets.items()
        }
        if tokens := [each for name, each in self.buckets.items() if name != "requests"]:
            named["tokens"] = min(tokens, key=lambda each: each.level)
        stated = {}
        for name, bucket in named.items():
            left = max(bucket.level, 0)
            full = datetime.datetime.fromtimestamp(time.time() + bucket.seconds_until(math.inf), datetime.UTC)
            stated[f"anthropic-ratelimit-{name}-limit"] = str(bucket.per_minute)
            stated[f"anthropic-ratelimit-{name}-remaining"] = str(
                int(left if name == "requests" else round(left, -3))
            )
            stated[f"anthropic-ratelimit-{name}-reset"] = full.strftime("%Y-%m-%dT%H:%M:%SZ")
        return stated

    def refusal(self, name, amount, seconds):
        message = (
            f"This request would exceed your rate limit of {self.buckets[name].per_minute} {name} a minute."
        )
        body = {"type": "error", "error": {"type": "rate_limit_error", "message": message}}
        return TooSoon(body, {**self.headers(), "retry-after": str(max(math.ceil(seconds), 1))})


class SilentLimits(Limits):
    """It has `requests`, and sends no headers. Its refusals are Gemini's, with `says_when` their delay."""

    says_when = True

    def needs(self, tokens_in, limit):
        return {"requests": 1}

    def headers(self):
        return {}

    def refusal(self, name, amount, seconds):
        return TooSoon(gemini_refusal(math.ceil(seconds) if self.says_when else None), {})


def gemini_refusal(seconds, quota="GenerateRequestsPerMinutePerProjectPerModel", value=15):
    violation = {"quotaId": quota, "quotaValue": str(value)}
    details = [{"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [violation]}]
    if seconds is not None:
        details.append({"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": f"{seconds}s"})
    message = "You exceeded your current quota, please check your plan and billing details."
    error = {"code": 429, "message": message, "status": "RESOURCE_EXHAUSTED", "details": details}
    return [{"error": error}]
