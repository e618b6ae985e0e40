"""The `papayya` command."""

import gc
import sys


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    gc.disable()  # What is imported lives for good. Collecting among it takes a quarter of a short command.
    from papayya._util.display_text import printable
    from papayya.cli.registry import app_for
    from papayya.errors import PapayyaError, RunaError

    app = app_for(next(iter(sys.argv[1:]), ""))
    gc.freeze()
    gc.enable()
    try:
        app(prog_name="papayya")
    except (PapayyaError, RunaError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
