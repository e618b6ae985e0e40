"""Speaks the batch APIs of OpenAI and Anthropic."""
