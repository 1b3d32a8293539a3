"""The strict base model, and field types that several schemas share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from silotune.io.logs import printable
from silotune.io.mistakes import NAME_PATTERN, UnknownKeyError


class Strict(BaseModel):
    """Frozen, with no coercion: `true` is no number, NaN and the infinities are refused, and so are unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKeyError(str(key), cls.model_fields)
        return given


def _as_text(value: Any) -> Any:
    if isinstance(value, bool):
        return "true" if value else "false"
    return str(value) if isinstance(value, int | float) else value


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def one_line(text: str) -> str:
    """Another party's words, with nothing in them that could steer a terminal or reorder the text around them."""
    return " ".join(printable(" ".join(text.split())).split())


def added(default: Any, description: str | None = None, **limits: Any) -> Any:
    """A field that is newer than its model. It is not written at its default, so older digests and files stay equal."""
    return Field(default, description=description, exclude_if=lambda value: value == default, **limits)


Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Count = Annotated[int, Field(gt=0)]
Share = Annotated[float, Field(gt=0, le=1)]
Epsilon = Annotated[float, Field(gt=0, le=1000)]
Delta = Annotated[float, Field(ge=1e-15, lt=1)]

Value = Annotated[str, BeforeValidator(_as_text)]
"""A value from a data file. TOML's `1` and `"1"` mean the same."""
Values = Annotated[list[Value], BeforeValidator(_as_list)]

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
"""Safe as a folder name and in a terminal."""
