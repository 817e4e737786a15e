"""Shortening a text that is shown to a model or a person."""


def without_middle(text: str, limit: int, mark: str) -> str:
    """Both ends of a text that is longer than `limit`, around `mark`. In that, `{}` is the number of characters cut."""
    half = limit // 2
    return text if len(text) <= limit else text[:half] + mark.format(len(text) - 2 * half) + text[-half:]
