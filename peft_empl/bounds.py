"""Types with bounds, for values that may come from a stranger's file. pydantic checks them."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

Checked = TypeVar("Checked")
_adapter = cache(TypeAdapter)


def within(low: float, high: float) -> Any:
    """For `Annotated[int, ...]` and `Annotated[float, ...]`. Text, booleans and NaN are refused."""
    return Field(strict=True, ge=low, le=high)


Flag = Annotated[bool, Field(strict=True)]
Share = Annotated[float, within(0, 1)]
Weight = Annotated[float, within(0, 1e6)]
Number = Annotated[float, within(-1e6, 1e6)]


def check(kind: type[Checked], values: Mapping[str, Any]) -> Checked:
    """The dataclass `kind` from plain data, or a one-line error that names the field."""
    try:
        return _adapter(kind).validate_python(values)  # type: ignore[arg-type]
    except ValidationError as errors:
        error = errors.errors()[0]
        place = ".".join(map(str, error["loc"]))
        if error["type"] == "value_error":
            raise ValueError(str(error["ctx"]["error"])) from None
        if error["type"] == "missing":
            raise ValueError(f"`{place}` is missing.") from None
        rule = error["msg"].replace("Input should", "must").replace("a valid ", "a ").replace("a tuple", "a list")
        rule = rule.replace("a integer", "a whole number")
        raise ValueError(f"`{place}` {rule}; got {error['input']!r:.60}.") from None
