"""The key of an input that holds an `Agent`'s message."""


def is_message_key(key: object) -> bool:
    """A spreadsheet's column may have it in another case, or with spaces around it."""
    return str(key).strip().lower() == "message"
