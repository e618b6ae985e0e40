"""A trace across processes, as the commands show it."""

import json

from provider import calls, play


def test_a_trace_stays_whole_across_a_pause_and_a_crash(project, model):
    model.respond = play(calls("look"), calls("pay"), calls("crash"), "Done.")
    project.write("""
        class Clerk(Agent):
            name, model = "clerk", "gpt-4o-mini"
            tools = [
                tool(lambda: "seen", name_override="look"),
                tool(lambda: "paid", name_override="pay", needs_approval=True),
                tool(lambda: die_once("crash") or "lived", name_override="crash"),
            ]

        if __name__ == "__main__":
            Clerk().run_sync("Go", run_id=ID)
    """)
    project.python()
    [paused] = json.loads(project.cli("traces", "list", "--json").stdout)
    project.client.items.approve(project.id)
    project.python(expect=-9)
    project.worker()
    project.wait_until(project.id, status="completed")
    [trace] = json.loads(project.cli("traces", "list", "--agent", "clerk", "--status", "ok", "--json").stdout)

    root, *steps = trace["spans"]
    assert [span["name"] for span in steps if span["type"] == "tool"] == ["look", "pay", "crash"]
    assert (len(steps), {span["parent_id"] for span in steps}, root["output"]) == (7, {root["id"]}, "Done.")
    assert trace["id"] == paused["id"] and steps[:3] == paused["spans"][1:]
    assert (paused["metadata"]["status"], trace["metadata"]["status"]) == ("paused", "completed")
    for id in (trace["id"][:8], project.id):
        assert "├─ Tool pay" in project.cli("traces", "show", id).stdout
    assert "completed" in project.cli("traces", "list").stdout
    assert "no trace" in project.refusal("traces", "show", "%")
