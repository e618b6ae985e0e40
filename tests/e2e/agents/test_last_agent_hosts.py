"""A session that continues with its last agent, from one host to the next and across a crash."""

from databases import postgres_project
from provider import calls, play
from support_agent import KEY, Api, decided

APP = """
    @tool
    def look_up():
        die_once("looking")
        return "found"

    @tool(needs_approval=True)
    def refund():
        return did("refunded")

    class Shipping(Agent):
        name, instructions = "shipping", "shipping"

    class Billing(Agent):
        name, instructions, tools, subagents = "billing", "billing", [look_up, refund], [Shipping.handoff]

    class Desk(Agent):
        name, instructions, subagents = "desk", "desk", [Billing.handoff]
        continue_with_last_agent = True

    if __name__ == "__main__":
        run = Desk().run_sync(sys.argv[1], session="s", run_id=ID + sys.argv[1])
        print(run.output, run.last_agent.name)
"""


def obey(request):
    """Call the tool that a message such as `!refund` names. Otherwise answer with the agent's prompt."""
    prompt, last = request["messages"][0]["content"], request["messages"][-1]
    is_order = last["role"] == "user" and last["content"].startswith("!")
    return play(calls(last["content"][1:]) if is_order else prompt)(request)


def test_chat_a_worker_and_the_server_all_continue(project, model):
    model.respond = obey
    project.write(APP)
    for text in ("!transfer_to_billing", "Hi"):
        assert project.cli("chat", "app.py:desk", "--session", "s", input=text).stdout == "billing\n"

    api = Api(project.listening("serve", "app.py", PAPAYYA_API_KEY=KEY).url)
    paused = api.post({"message": "!refund", "session_id": "s"}, "desk").json()
    assert api.post({"message": "!transfer_to_shipping", "session_id": "s"}, "desk").status_code == 200
    resumed = api.post({"run_id": paused["run_id"], "decisions": decided(paused)}, "desk").json()
    assert (resumed["output"], project.effects) == ("billing", ["refunded"])

    project.worker()
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Hi", "last_agent": "shipping"},
    ]
    for given, expected in (({"session_id": "s"}, "billing"), ({"history": history}, "shipping")):
        id = project.client.items.create("desk", {"message": "Hi", **given})["id"]
        assert project.client.items.wait(id)["output"] == expected


@postgres_project
def test_a_turn_that_crashed_keeps_its_agent_although_another_turn_handed_off(each_project, model):
    model.respond = obey
    each_project.write(APP)
    assert each_project.python("app.py", "!transfer_to_billing") == "billing billing\n"
    each_project.python("app.py", "!look_up", expect=-9)
    assert each_project.python("app.py", "!transfer_to_shipping") == "shipping shipping\n"

    assert each_project.python("app.py", "!look_up") == "billing billing\n"
    assert each_project.python("app.py", "Hi") == "billing billing\n"
