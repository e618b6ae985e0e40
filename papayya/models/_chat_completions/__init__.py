"""OpenAI's chat-completions protocol, which most providers speak."""
