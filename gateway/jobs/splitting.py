"""Splitting of an upload into the items of a job."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from gateway.jobs.compression import StoredFile, check_compression_ratio, slice_zip
from gateway.jobs.items import JobItem, pack_item
from rilievo.errors import InvalidRequestError, TooLargeError
from rilievo.io.archives import MAX_EXPANDED_BYTES, MAX_MEMBERS, is_zip
from rilievo.io.bundles import sanitize_member_path, sort_numbered_files
from rilievo.io.directories import PHOTO_SUFFIXES, is_hidden_or_metadata, make_natural_sort_key
from rilievo.io.media_kinds import detect_source
from rilievo.io.textures import find_textures
from rilievo.schemas.names import fold_case
from rilievo.server.uploads import Upload

_MAGIC_BYTE_COUNT = 64  # enough for `detect_source`


def _pack_input(path: str, name: str, files: Mapping[str, StoredFile]) -> JobItem:
    item = pack_item(path, name, files)
    check_compression_ratio(path, sum(file.size for file in files.values()), len(item.data))
    return item


def _extract_files(uploads: Sequence[Upload]) -> list[tuple[PurePosixPath, StoredFile]]:
    """Return the uploaded files and the members of uploaded zips. No path is absolute or contains `..`."""
    files: list[tuple[PurePosixPath, StoredFile]] = []
    for upload in uploads:
        members = None
        if is_zip(upload.data) and not upload.filename.lower().endswith(".npz"):
            remaining_bytes = MAX_EXPANDED_BYTES - sum(file.size for _, file in files)
            members = slice_zip(upload.data, upload.filename or "The upload", remaining_bytes)
        if members is not None and "vertices.npy" not in members:  # otherwise it is an npz mesh without its suffix
            names = sorted(members, key=lambda name: (make_natural_sort_key(name), name))
            paths = [(sanitize_member_path(name), name) for name in names]
            files += [(path, members[name]) for path, name in paths if not is_hidden_or_metadata(path)]
        else:
            files.append((sanitize_member_path(upload.filename), StoredFile(upload.data, len(upload.data))))
        if len(files) > MAX_MEMBERS:
            raise TooLargeError(f"Field 'input' has {len(files)} files; the maximum is {MAX_MEMBERS}. Split the job.")
    if not files:
        raise InvalidRequestError("The upload has no files. Send a zip, or files, in the multipart field `input`.")
    return files


def build_photo_items(uploads: list[Upload]) -> list[JobItem]:
    """Return one item for each file, named after it."""
    return _build_file_items(_extract_files(uploads))


def build_measurement_items(uploads: list[Upload]) -> list[JobItem]:
    """Like `build_photo_items`, but without the material files and the textures of scans."""
    files = _extract_files(uploads)
    files_by_path = dict(files)
    skipped = find_textures(files_by_path, lambda path, byte_count: files_by_path[path].read(byte_count))
    obj_directories = {path.parent for path in files_by_path if path.suffix.lower() == ".obj"}
    skipped |= {path for path in files_by_path if path.suffix.lower() == ".mtl" and path.parent in obj_directories}
    return _build_file_items([(path, file) for path, file in files if path not in skipped])


def _build_file_items(files: Sequence[tuple[PurePosixPath, StoredFile]]) -> list[JobItem]:
    """The items' names are unique, even on a file system that ignores case and Unicode composition."""
    stems = [str(path).removesuffix(path.suffix) for path, _ in files]
    stem_counts = Counter(map(fold_case, stems))
    items, used_names = [], set()
    for position, ((path, file), stem) in enumerate(zip(files, stems, strict=True), 1):
        name = stem if stem_counts[fold_case(stem)] == 1 else str(path)
        while fold_case(name) in used_names:
            name += f"-{position}"
        used_names.add(fold_case(name))
        items.append(_pack_input(str(path), name, {"": file}))
    return items


def build_video_item(uploads: list[Upload]) -> JobItem:
    """Return one item that contains a video, or its frames in order, without files such as notes.txt."""
    files = _extract_files(sort_numbered_files(uploads, lambda upload: upload.filename))
    if len(files) == 1:
        return _pack_input(str(files[0][0]), "", {"": files[0][1]})
    sources = {
        index: source
        for index, (path, file) in enumerate(files)
        if (source := detect_source(file.read(_MAGIC_BYTE_COUNT))) or path.suffix.lower() in PHOTO_SUFFIXES
    }
    if set(sources.values()) != {"image"}:
        raise InvalidRequestError("A `sequence` job takes one video, or its frames as images. Send a job for each.")
    return _pack_input("frames/", "", {f"{index}{files[index][0].suffix}": files[index][1] for index in sources})


def build_capture_items(uploads: list[Upload], skip_count: int | None) -> list[JobItem]:
    """Return one item for each capture: a file `ada.npz` or `ada/monday.npz`, or a directory of frames `ada/monday/`.

    `skip_count` is the option `skip_folders`: the number of leading directories to ignore in each path.
    """
    files = _extract_files(uploads)
    has_single_root = len({path.parts[0] for path, _ in files}) == 1
    if skip_count is None and has_single_root and any(len(path.parts) > 2 for path, _ in files):
        raise InvalidRequestError(
            "All files are in one directory. Pass skip_folders=1 if it contains a directory for each person, or "
            "skip_folders=0 if it belongs to one person."
        )
    skip_count = skip_count or 0
    items: list[JobItem] = []
    frames: dict[str, dict[str, StoredFile]] = defaultdict(dict)
    for path, file in files:
        relative_parts = path.parts[skip_count:]
        if not relative_parts:
            raise InvalidRequestError(f"{path} is not inside {skip_count} directories. Lower skip_folders, or omit it.")
        if len(relative_parts) <= 2:
            items.append(_pack_input(str(path), get_person_name(str(path), skip_count), {"": file}))
        else:
            frames[f"{path.parent}/"][path.name] = file
    return items + [_pack_input(path, get_person_name(path, skip_count), group) for path, group in frames.items()]


def get_person_name(item_path: str, skip_count: int) -> str:
    """Return the name under which the item at `item_path` is enrolled, ignoring `skip_count` leading directories."""
    path = PurePosixPath(item_path)
    return path.parts[skip_count] if len(path.parts) > skip_count + 1 else path.stem
