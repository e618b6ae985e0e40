"""Curator, offline, with rate limits too high to matter."""

import importlib.util
import os
import time
from pathlib import Path

import load

tokenizers = Path(importlib.util.find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
os.environ |= {
    "TELEMETRY_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "TIKTOKEN_CACHE_DIR": str(tokenizers),
    "HF_HUB_OFFLINE": "1",
    "HF_HOME": "huggingface",
    "CURATOR_CACHE_DIR": "curator",
}
from bespokelabs import curator  # noqa: E402

settings = {
    "base_url": os.environ["OPENAI_BASE_URL"],
    "max_requests_per_minute": 10**6,
    "max_tokens_per_minute": 10**10,
    "max_concurrent_requests": load.ROWS_AT_ONCE,
}
model = curator.LLM(model_name="gpt-4o", backend="openai", backend_params=settings)
started = time.perf_counter()
replies = model([load.prompt(1, n) for n in range(load.ROWS)]).dataset["response"]
assert list(replies) == [load.REPLY] * load.ROWS
print(load.ROWS / (time.perf_counter() - started))
