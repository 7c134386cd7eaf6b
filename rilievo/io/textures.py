"""Finds the images that scans use as textures, which are not photos of further people."""

import posixpath
import re
from collections.abc import Callable, Collection
from pathlib import PurePath
from typing import TypeVar

from rilievo.io.directories import PHOTO_SUFFIXES
from rilievo.schemas.names import fold_case

_Path = TypeVar("_Path", bound=PurePath)

_HEAD_BYTE_COUNT = 1 << 16
_VRML_REFERENCE = re.compile(r'\burl[\s\[]+"([^"\n]+)"')
_REFERENCES = {
    ".mtl": re.compile(r"^[ \t]*(?:map_\w+|bump|norm|disp)[ \t]+(\S.*)", re.M | re.I),
    ".ply": re.compile(r"^comment TextureFile (.+)", re.M | re.I),
    ".wrl": _VRML_REFERENCE,
    ".vrml": _VRML_REFERENCE,
}
# MTL options that may precede a texture's file name, as in `-s 1 1 1 skin.png`.
_MAP_OPTIONS = re.compile(r"^(?:-\w+\s+(?:(?:[-\d.]+|on|off)\s+)+)+")


def parse_asset_path(reference: str) -> str:
    """Return the path in a scan's `reference` to a file, without MTL options, quotes and Windows separators."""
    return _MAP_OPTIONS.sub("", reference.strip()).strip('"').replace("\\", "/")


def find_textures(paths: Collection[_Path], read_head: Callable[[_Path, int], bytes]) -> set[_Path]:
    """Return the images in `paths` that an MTL, PLY or VRML file in it names. `read_head` gets a byte count."""
    texture_keys = set()
    for path in paths:
        if pattern := _REFERENCES.get(path.suffix.lower()):
            text = read_head(path, _HEAD_BYTE_COUNT).decode(errors="surrogateescape")
            for name in map(parse_asset_path, pattern.findall(text)):
                # Scanners also write paths that exist only on their own computer.
                texture_keys |= {_make_key(path.parent / name), _make_key(path.parent / posixpath.basename(name))}
    return {path for path in paths if path.suffix.lower() in PHOTO_SUFFIXES and _make_key(path) in texture_keys}


def _make_key(path: PurePath) -> str:
    return fold_case(posixpath.normpath(path.as_posix()))
