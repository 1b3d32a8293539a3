"""Packages that only some jobs need, and how to install them."""

import importlib.util
import shlex
import sys

from silotune.errors import InputError


def missing_extra(module: str, extra: str, needed_by: str) -> str | None:
    """What to tell the user, if `module` is not installed."""
    if importlib.util.find_spec(module) is not None:
        return None
    # Silotune is on no package index. Only this interpreter's pip is sure to take the name for the installed copy.
    command = shlex.join([sys.executable, "-m", "pip", "install", f"silotune[{extra}]"])
    return f"{needed_by} needs the package {module}, from the extra `{extra}`. Install it with: {command}"


def require_extra(module: str, extra: str, needed_by: str) -> None:
    if message := missing_extra(module, extra, needed_by):
        raise InputError(message)
