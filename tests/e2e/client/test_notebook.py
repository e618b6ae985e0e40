"""`map_frame` in a real Jupyter kernel."""

from jupyter_client.manager import start_new_kernel

CELL = """
import pandas as pd
import papayya
from effects import await_gate

def measure(text: str) -> dict:
    if text == "last":
        await_gate("seen")
    return {"letters": len(text)}

print(papayya.map_frame(measure, pd.DataFrame({"text": ["a", "bb", "last"]})).letters.tolist())
"""


def test_a_cell_shows_a_bar_that_moves_while_its_rows_run(project):
    bars, printed = [], []

    def note(message):
        if message["msg_type"] in ("display_data", "update_display_data"):
            bars.append(message["content"]["data"]["text/html"])
            if 'value="2"' in bars[-1]:
                project.open("seen")
        elif message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
            printed.append(message["content"]["text"])

    environment = project.env(IPYTHONDIR=str(project.folder / "ipython"))
    kernel, client = start_new_kernel(cwd=project.folder, env=environment)
    try:
        reply = client.execute_interactive(CELL, output_hook=note, timeout=120)
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)

    assert (reply["content"]["status"], "".join(printed).strip()) == ("ok", "[1, 2, 4]")
    assert bars[0].startswith('<progress value="0" max="3">')
    assert bars[-1].startswith('<progress value="3" max="3">') and "3 completed" in bars[-1]
