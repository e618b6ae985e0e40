"""A way round CPython's bug gh-106905, which 3.11.8 and 3.12.2 correct.

`ast.parse` raises `SystemError` if a second parse runs in the middle of it. That happens when a garbage
collection starts there and a finalizer, or another thread, formats a traceback. pytest and Hypothesis both
parse source while tests run, so any test could fail by chance.
"""

import ast
import gc
import threading

_parse = ast.parse
_lock = threading.RLock()


def parse_without_collecting(*args, **options):
    with _lock:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return _parse(*args, **options)
        finally:
            if was_enabled:
                gc.enable()
