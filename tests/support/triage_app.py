"""The app that the tests of triage share. A row fails or degrades according to its text."""

APP = """
    from provider import chat

    @step
    def fetch(text):
        did(f"fetch {text}")
        if "missing" in text and not os.path.exists("mended.open"):
            raise LookupError(f"no account {int(time.time() * 1e6)} for '{text}'")
        return text

    @llm
    def ask(text):
        did(f"ask {text}")
        return chat(text, "length" if "long" in text and not os.path.exists("mended.open") else "stop")

    @agent
    def job(text: str):
        reply = ask(fetch(text))["choices"][0]["message"]["content"]
        if "odd" in text:
            raise KeyError("topic")
        return reply
"""
OWN_APP = APP.replace("@agent", "@agent(ID)")
"""The same, with an agent whose name no other test has."""
