"""Text that is safe to log or show."""

import traceback


def printable(text: str) -> str:
    """Text from another party must not steer a terminal."""
    return "".join(filter(str.isprintable, text))


def trace(error: BaseException) -> str:
    """What was raised and where, without the message, which may quote a record."""
    kind = type(error).__name__ + (f" ({error.strerror})" if isinstance(error, OSError) and error.strerror else "")
    frames = traceback.extract_tb(error.__traceback__)
    return f"{kind} at {' < '.join(f'{frame.filename}:{frame.lineno}' for frame in reversed(frames[-6:]))}"
