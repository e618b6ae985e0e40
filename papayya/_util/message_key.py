"""The key of an input that holds an `Agent`'s message."""


def is_message_key(key: object) -> bool:
    """Whether the key is `message`, in any case and with any spaces around it, as a column's name may be."""
    return str(key).strip().lower() == "message"
