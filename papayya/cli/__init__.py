"""The `papayya` command. Its modules parse arguments and print, and the client does the work."""

import gc
import os
import sys


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if reconfigure := getattr(stream, "reconfigure", None):
            reconfigure(errors="backslashreplace")
    # Imported objects live until exit. Collecting garbage among them would take a quarter of a short command.
    gc.disable()
    from papayya._util.display_text import printable
    from papayya.cli.registry import app_for
    from papayya.errors import CapReached, ItemWorked, PapayyaError, RunaError

    app = app_for(next(iter(sys.argv[1:]), ""))
    gc.freeze()
    gc.enable()
    try:
        if os.environ.get("PAPAYYA_CONFIG") and not {"--help", "--version"} & set(sys.argv):
            from papayya.cli import app_loader

            app_loader.load_configuration(os.environ["PAPAYYA_CONFIG"])
        app(prog_name="papayya")
    except (PapayyaError, RunaError) as error:
        if isinstance(error, CapReached):
            error.with_remedy("Resume it with a higher one: --budget.")
        elif isinstance(error, ItemWorked):
            error.with_remedy("To run it again all the same, use --force.")
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)
