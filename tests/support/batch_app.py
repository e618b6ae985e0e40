"""The app that the tests of runs share: one model call an item, through the real SDK."""

CALL_USD = 0.00021
"""What `provider.chat` costs."""

APP = """
    import openai

    model = openai.{client}(base_url=os.environ["MODEL_URL"], api_key="test", max_retries=0)
    if os.path.exists("priced.open"):
        papayya.set_price("home-made", input=0.15, output=0.60)

    @llm
    {is_async}def ask(text):
        messages = [{{"role": "user", "content": text}}]
        return {awaits}model.chat.completions.create(model="any", messages=messages)

    @agent
    {is_async}def job(text: str):
        if text.startswith("bad"):
            raise ValueError(f"row {{text}} has no customer")
        return ({awaits}ask(text)).choices[0].message.content
"""


def serve(project, provider, workers=1, *, concurrency=5, is_async=False):
    """Write the app, and start its workers."""
    words = ("AsyncOpenAI", "async ", "await ") if is_async else ("OpenAI", "", "")
    project.write(APP.format(**dict(zip(("client", "is_async", "awaits"), words, strict=True))))
    project.settings["MODEL_URL"] = provider.url
    return project.workers(workers, "--concurrency", str(concurrency))


def rows(count, prefix="row", **fields):
    return [{"input": f"{prefix} {n}", "item_id": f"{prefix}-{n}", **fields} for n in range(count)]
