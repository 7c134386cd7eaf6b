"""Base classes for options, pagination and errors."""

from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from rilievo.errors import RilievoError

Item = TypeVar("Item")


class Options(BaseModel):
    """A query string or a JSON body. Unknown names are rejected, so that a typo never selects a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class PageOptions(Options):
    """Pagination options of a list route."""

    limit: int = Field(100, ge=1, le=1000, description="The maximum number of items to return.")
    cursor: str | None = Field(None, max_length=2000, description="The `next` value of the previous page.")


class Page(BaseModel, Generic[Item]):
    """One page of a list."""

    items: list[Item]
    next: str | None = Field(description="The `cursor` of the next page, or null on the last page.")


class Problem(BaseModel):
    """An error, in the format of RFC 9457."""

    title: str = Field(description="The HTTP status phrase.")
    status: int
    code: str = Field(description="A stable, machine-readable error code.")
    detail: str = Field(description="A human-readable cause and remedy. The wording may change.")

    def to_exception(self, retry_after_s: int | None = None) -> RilievoError:
        """Return the `RilievoError` that has this problem's code."""
        return RilievoError.by_code.get(self.code, RilievoError)(self.detail, retry_after_s=retry_after_s)
