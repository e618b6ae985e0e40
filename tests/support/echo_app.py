"""The app that the tests of `papayya run` share. A row's text decides how its model call goes."""

APP = """
    import pydantic
    from provider import chat

    class Row(pydantic.BaseModel):
        text: str
        times: int = 1

    @llm
    def ask(text):
        did(text)
        if text == "wait":
            wait_for("model")
        if text == "break" and not os.path.exists("mended.open"):
            raise ValueError("bad \\x1b[31m [bold]row")
        if text == "broke" and not os.path.exists("mended.open"):
            while "fine" not in open("effects.log").read():  # Or the run's pause would hold that row too.
                time.sleep(0.05)
            raise papayya.CreditExhausted("top up")
        return chat(text, "length" if text == "long" else "stop")

    @agent
    def echo(row: Row): return ask(row.text)["choices"][0]["message"]["content"] * row.times
"""
OWN_APP = APP.replace("@agent", "@agent(ID)")
"""The same, with an agent whose name no other test has."""
