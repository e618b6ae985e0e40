"""Starts Python processes for the tests without paying for the imports each time.

It imports papayya once, connects to nothing, and forks for each request. The child then runs its
program as `python` would, to the interpreter's own exit.
"""

import atexit
import gc
import importlib
import json
import os
import runpy
import select
import sys
from pathlib import Path

PRELOADED = """
    papayya.worker.host papayya.client.client papayya.client.agent_decorator papayya.durable.decorators
    papayya.client._local_runs.map_and_iter papayya.client.temporal_item_source papayya.agents
    papayya._ledger.backends.postgres papayya.dashboard.app
    alembic.command genai_prices.data jsonschema httpcore2 temporalio.envconfig anyio._backends._asyncio
    openai.resources.chat.chat openai.resources.responses.responses anthropic pydantic.v1 chardet
"""
TAKEN_APART = {*sys.stdlib_module_names, "__main__", "papayya"}


def serve():
    """Returns only in a child, with its request."""
    endings = {}
    while True:
        if select.select([0], [], [], 0.02)[0]:
            if not (line := sys.stdin.readline()):
                os._exit(0)
            request = json.loads(line)
            if not (pid := os.fork()):
                return request
            endings[pid] = Path(request["ending"])
            print(pid, flush=True)
        while endings and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            endings.pop(ended[0]).write_text(f"{os.waitstatus_to_exitcode(ended[1])}\n")


def spare_libraries(names):
    """Keep the exit from taking these modules apart, which costs more than most programs' own work."""
    for name in names:
        sys.modules.pop(name, None)


def become(request):
    for number, path in enumerate(request["streams"]):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND if number else os.O_RDONLY), number)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.path.insert(0, request["folder"])
    program, *arguments = request["arguments"]
    if program == "-m":
        sys.argv = arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = [program, *arguments]
        main = sys.modules["__main__"] = type(sys)("__main__")
        main.__file__ = str(Path(program).absolute())
        exec(compile(Path(program).read_text(), main.__file__, "exec"), vars(main))


if __name__ == "__main__":
    libraries = []
    atexit.register(spare_libraries, libraries)  # The first to be registered is the last to run.
    for name in PRELOADED.split():
        importlib.import_module(name)
    importlib.import_module("papayya.cli.registry").app_for("")
    libraries += [name for name in sys.modules if name.partition(".")[0] not in TAKEN_APART]
    gc.freeze()
    gc.set_threshold(20_000)  # As in the tests' own process, this saves the time of most collections.
    become(serve())
