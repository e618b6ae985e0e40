"""The built-in model for Anthropic's Messages protocol."""
