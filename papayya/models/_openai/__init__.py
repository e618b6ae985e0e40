"""The built-in model for OpenAI's two protocols, chat completions and Responses."""
