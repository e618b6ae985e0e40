"""The app for the tests that repeat `papayya run`. Its rows are plain text."""

APP = """
    from provider import chat

    @llm
    def ask(text):
        did(text)
        if text == "wait":
            wait_for("model")
        if text == "break":
            raise ValueError("bad row")
        return chat(text)

    @agent
    def echo(text: str): return ask(text)["choices"][0]["message"]["content"]
"""
OWN_APP = APP.replace("@agent", "@agent(ID)")
"""The same, with an agent whose name no other test has."""
