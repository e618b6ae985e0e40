"""The `papayya` command."""

import gc
import sys


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    gc.disable()  # What is imported lives for good. Collecting among it takes a quarter of a short command.
    from papayya.cli.commands import app_for
    from papayya.errors import PapayyaError, RunaError
    from papayya.showing import printable

    app = app_for(next(iter(sys.argv[1:]), ""))
    gc.freeze()
    gc.enable()
    try:
        app(prog_name="papayya")
    except (PapayyaError, RunaError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
