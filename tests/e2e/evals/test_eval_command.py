"""`papayya eval`."""

import json
import threading

from judged_agent import world
from servers import until


def test_killed_halfway_it_pays_only_for_what_is_missing(project, model):
    project.settings.update(PAPAYYA_HEARTBEAT_SECONDS="3", PAPAYYA_PICKUP_SECONDS="2")
    respond, go = world(), threading.Event()
    model.respond = lambda request: (len(model.requests) != 8 or go.wait()) and respond(request)
    project.write('class Helper(Agent):\n    name, model = "helper", "gpt-4o-mini"')
    (project.folder / "cases.jsonl").write_text("".join(f'"hi {n}"\n' for n in range(5)))
    command = ("eval", "app.py", "cases.jsonl", "--concurrency", "1")
    first = project.start("-m", "papayya", *command)
    until(lambda: len(model.requests) == 8)
    first.crash()
    go.set()

    assert "5 passed, 0 failed" in project.cli(*command).stdout and len(model.requests) == 15 + 1
    model.respond = world(task_completion={"score": 0.5})
    again = json.loads(project.cli(*command, "--json", expect=1).stdout)
    assert (again["score"], again["cases"][0]["regressed"], len(model.requests)) == (0.5, True, 31)
    assert "paused" in project.cli(*command, "--budget", "0.0001", expect=3).stderr
