"""`papayya chat`, in a terminal."""

import contextlib
import os
import pty
import subprocess
import sys
import threading

from bank_app import APP
from provider import calls, echo, play
from servers import until


def test_in_a_terminal_it_asks_about_approvals_and_keeps_the_conversation(project, model):
    project.write(APP)
    model.respond = play(*(calls(("pay", {"amount": amount})) for amount in (1, 2, 3)), echo)
    (ours, theirs), screen = pty.openpty(), bytearray()
    command = [sys.executable, "-m", "papayya", "chat", "app.py"]

    def watch():
        with contextlib.suppress(OSError):
            while shown := os.read(ours, 1000):
                screen.extend(shown)

    def answer(prompt, times, text):
        until(lambda: screen.count(prompt) == times, f"{prompt} on the screen")
        os.write(ours, text)

    chat = subprocess.Popen(
        command, cwd=project.folder, env=project.env(), stdin=theirs, stdout=theirs, stderr=theirs
    )
    os.close(theirs)
    threading.Thread(target=watch, daemon=True).start()
    try:
        answer(b"> ", 1, b"Pay\n")
        answer(b"Allow it?", 1, b"n\n")
        answer(b"Allow it?", 2, b"always\n")
        until(lambda: b"paid 2 | paid 3" in screen, "the answer")
        model.respond = play("Bye.")
        answer(b"> ", 2, b"Thanks\n")
        answer(b"> ", 3, b"\x04")
        assert chat.wait(90) == 0
    finally:
        chat.kill()
        os.close(ours)

    assert project.effects == ["paid 2", "paid 3"] and len(model.requests[-1]["messages"]) == 9
