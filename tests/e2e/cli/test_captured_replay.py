"""Replaying an item whose model requests were made between its steps."""


def test_a_replay_reuses_captured_streams_and_asks_again_for_the_bad_one(project, billing):
    billing.brain = lambda turn: "" if len(billing.answered) == 1 else "Fine."
    project.write("""
        from model_clients import ask

        @agent
        def job(text: str):
            return [ask(prompt, "chat", "stream") for prompt in "ab"]
    """)
    project.cli("run", "app.py", "row", "--run-id", project.id)
    project.cli("replay", project.id, "--app", "app.py")

    assert project.client.items.list()[0]["output"] == ["Fine.", "Fine."]
    assert [turn.prompt for turn in billing.answered] == ["a", "b", "b"]
