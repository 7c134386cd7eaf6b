"""Validation, comparison and URL encoding of the names of galleries, people and packs."""

import unicodedata
from typing import Annotated
from urllib.parse import quote

from pydantic import AfterValidator, Field

from rilievo.errors import InvalidRequestError

MAX_NAME_LENGTH = 200


def validate_name(text: str) -> str:
    """Validate a name and return it in Unicode NFC, so that composed and decomposed accents are equivalent."""
    name = unicodedata.normalize("NFC", text)
    if not 1 <= len(name) <= MAX_NAME_LENGTH:
        raise InvalidRequestError(f"The name has {len(name)} characters; it must have 1 to {MAX_NAME_LENGTH}.")
    if name in (".", ".."):
        raise InvalidRequestError("A name cannot be '.' or '..', because URLs treat those as relative paths.")
    if any(character in "/\\" or unicodedata.category(character) in ("Cc", "Cs") for character in name):
        raise InvalidRequestError("A name cannot contain '/', '\\' or a control character, and must be valid UTF-8.")
    return name


def escape_path_segment(name: str) -> str:
    """Validate `name` and percent-encode it as one segment of a URL path."""
    return quote(validate_name(name), safe="")


def build_gallery_path(gallery: str, *segments: str) -> str:
    """Return the escaped path of `gallery`, followed by `segments`."""
    return "/v1/galleries/" + "/".join(map(escape_path_segment, (gallery, *segments)))


def fold_case(text: str) -> str:
    """Return the form of `text` in which case and Unicode composition do not matter."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())


Name = Annotated[
    str,
    Field(description=f"1 to {MAX_NAME_LENGTH} characters, with no slash, backslash or control character."),
    AfterValidator(validate_name),
]
