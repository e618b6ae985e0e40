"""How well three workers, at a concurrency of 50 each, share one limit on tokens.

The provider is the tests' fake, which enforces each limit as the real one is documented to. The limit halves
in mid-run. Set PAPAYYA_DATABASE_URL to measure Postgres. Exits 1 if a row fails, if under 90% of a limit is
used, or if 2% of the requests are refused after the first five seconds under a limit.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import anthropic
import openai

import papayya

WORKERS, CONCURRENCY = 3, 50
SECONDS, SETTLING_SECONDS = 65, 5
KEY = os.environ.setdefault("PACING_KEY", uuid.uuid4().hex)
_clients: dict[str, object] = {}


@papayya.agent
def paced(url: str, protocol: str, words: int) -> str:
    messages = [{"role": "user", "content": "word " * words}]
    kind = anthropic.Anthropic if protocol == "messages" else openai.OpenAI
    client = _clients.get(url) or _clients.setdefault(url, kind(base_url=url, api_key=KEY))
    if protocol == "messages":
        return (
            client.messages.create(model="claude-haiku-4-5", max_tokens=4000, messages=messages)
            .content[-1]
            .text
        )
    reply = client.chat.completions.create(model="gpt-6-luna", max_completion_tokens=400, messages=messages)
    return reply.choices[0].message.content


def measure(name: str, protocol: str, limits, quota: str) -> bool:
    """Print the figures for one way of counting, and return whether they meet the targets."""
    from billing_provider import BillingProvider, Say

    def brain(turn) -> Say:
        time.sleep(random.uniform(0.5, 2))
        return Say("Done.", tokens=random.randint(50, 350))

    provider, client, bucket = BillingProvider(), papayya.Papayya(), limits.buckets[quota]
    provider.brain, provider.limits = brain, limits
    url = provider.url if protocol == "messages" else f"{provider.url}/v1"
    rows = (
        {"input": {"url": url, "protocol": protocol, "words": random.randint(80, 720)}} for _ in range(3000)
    )
    run, meets = client.runs.create("paced", rows)["id"], True
    while not limits.accepted:
        time.sleep(0.01)
    for _ in ("the whole limit", "half of it"):
        began = time.monotonic()
        time.sleep(SECONDS)
        end, refused = began + SECONDS, limits.refused_share(began + SETTLING_SECONDS)
        # What was saved up before the run must not count, so the second half is measured by itself too.
        starts = began + SETTLING_SECONDS, began + SECONDS / 2
        used = min(
            bucket.used_between(start, end) / (bucket.per_minute * (end - start) / 60) for start in starts
        )
        print(f"{name}, {bucket.per_minute:,} a minute: {used:.0%} used, {refused:.1%} of requests refused")
        meets &= used >= 0.9 and refused < 0.02
        limits.set(**{quota: bucket.per_minute // 2})
    counts = client.runs.cancel(run)["counts"]
    print(f"{name}: {counts.get('completed', 0):,} rows completed, {counts.get('failed', 0)} failed")
    return meets and "failed" not in counts


def main() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
    from limits import AnthropicLimits, OpenAILimits

    cases = [
        ("OpenAI's tokens", "chat", lambda: OpenAILimits(requests=5000, tokens=240_000), "tokens"),
        (
            "The same, enforced each second",
            "chat",
            lambda: OpenAILimits(window=1, requests=5000, tokens=240_000),
            "tokens",
        ),
        (
            "Anthropic's output",
            "messages",
            lambda: AnthropicLimits(requests=4000, input=10**6, output=40_000),
            "output",
        ),
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.environ["PAPAYYA_HOME"] = home
        command = [sys.executable, "-m", "papayya", "worker", __file__, "--concurrency", str(CONCURRENCY)]
        workers = [
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
            for _ in range(WORKERS)
        ]
        try:
            for worker in workers:
                next(line for line in worker.stdout if b"Ready" in line)
            met = [measure(name, protocol, limits(), quota) for name, protocol, limits, quota in cases]
        finally:
            for worker in workers:
                worker.terminate()
                worker.wait()
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
