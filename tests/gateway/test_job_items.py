"""Splitting an upload into a job's items and batches."""

import tracemalloc
import unicodedata
from pathlib import PurePosixPath

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from gateway.jobs.batches import split_into_batches
from gateway.jobs.items import decompress_item, list_item_files
from gateway.jobs.splitting import build_capture_items, build_photo_items, build_video_item
from rilievo.errors import InvalidRequestError, TooLargeError, UnsupportedMediaError
from rilievo.io.archives import read_zip, write_npz, write_zip
from rilievo.server.uploads import Upload


def make_zip_uploads(*paths):
    return [Upload("input", "all.zip", write_zip({path: path.encode() for path in paths}))]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("aAä\u0308./\\-12", max_size=6), min_size=1, max_size=8))
@example(["ä.jpg", "a\u0308.jpg"])
def test_result_names_are_unique_and_cannot_escape_directory(filenames):
    items = build_photo_items([Upload("input", filename, b"x") for filename in filenames])
    assert len({unicodedata.normalize("NFC", item.name).casefold() for item in items}) == len(filenames)
    for item in items:
        path = PurePosixPath(item.name + ".glb")
        assert not path.is_absolute()
        assert ".." not in path.parts
        assert "\\" not in item.name


def test_each_archive_layout_gives_correct_person_name():
    paths = ("ada.npz", "bob\\1.npz", "eve/mon/1.obj", "eve/mon/2.obj", "eve/tue/1.obj")
    items = build_capture_items(make_zip_uploads(*paths), None)
    assert [item.path for item in items] == ["ada.npz", "bob/1.npz", "eve/mon/", "eve/tue/"]
    assert [item.name for item in items] == ["ada", "bob", "eve", "eve"]
    assert list(read_zip(decompress_item(items[2]).data, "frames")) == ["1.obj", "2.obj"]


@pytest.mark.parametrize("filename", ["", "0", "scan.npz"])
def test_npz_mesh_is_one_item_with_or_without_a_suffix(filename):
    npz = write_npz({"vertices": [[0.0, 0.0, 0.0]], "triangles": [[0, 0, 0]]})
    assert [decompress_item(item).data for item in build_photo_items([Upload("input", filename, npz)])] == [npz]


def test_single_top_level_directory_requires_skip_folders():
    uploads = make_zip_uploads("people/ada/1.npz", "people/bob/1.npz")
    with pytest.raises(InvalidRequestError, match="skip_folders=1"):
        build_capture_items(uploads, None)
    assert [item.name for item in build_capture_items(uploads, 1)] == ["ada", "bob"]
    assert [item.name for item in build_capture_items(uploads, 0)] == ["people", "people"]
    with pytest.raises(InvalidRequestError, match="not inside 3 directories"):
        build_capture_items(uploads, 3)


def make_frames(*names):
    return {name: b"\x89PNG" + name.encode() for name in names}


def list_frame_names(uploads):
    return [data[4:].decode() for _, data in list_item_files(decompress_item(build_video_item(uploads)))]


def test_frames_are_sorted_only_if_their_names_differ_in_numbers():
    for names, expected in (("f1.png f10.png f2.png", "f1.png f2.png f10.png"), ("right left", "right left")):
        uploads = [Upload("input", name, data) for name, data in make_frames(*names.split()).items()]
        assert list_frame_names(uploads) == expected.split()


def test_zip_of_frames_may_contain_notes_but_no_video_or_corrupt_frame():
    frames = make_frames("1.png", "2.png")
    assert list_frame_names([Upload("input", "a.zip", write_zip(frames | {"notes.txt": b"take 2"}))]) == list(frames)
    for other_file in ({"clip.mp4": b"\0\0\0\x18ftypmp42"}, {"3.png": b"corrupt"}):
        with pytest.raises(InvalidRequestError, match="one video, or its frames"):
            build_video_item([Upload("input", "a.zip", write_zip(frames | other_file))])


@pytest.mark.parametrize("item_count", [1, 3, 4, 5, 127, 128, 129, 20_000])
def test_batches_contain_each_item_once(item_count):
    assert [position for batch in split_into_batches(item_count) for position in batch] == list(range(item_count))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(max_size=20), min_size=1, max_size=5), st.integers(0, 5000), st.booleans())
def test_stored_items_are_no_larger_than_the_zip_and_decompress_to_its_files(patterns, repeat_count, compress):
    files = {f"ada/monday/é{index}.obj": pattern * repeat_count for index, pattern in enumerate(patterns)}
    uploads = [Upload("input", "all.zip", write_zip(files, compress=compress))]
    photos, (frames,) = build_photo_items(uploads), build_capture_items(uploads, 0)
    assert sum(len(item.data) for item in photos) == len(frames.data) < len(uploads[0].data)
    assert {item.path: decompress_item(item).data for item in photos} == files
    assert list(read_zip(decompress_item(frames).data, "frames").values()) == list(files.values())


def test_splitting_zip_does_not_retain_decompressed_files():
    archive = write_zip({f"{index}.jpg": bytes(10 << 20) for index in range(10)}, compress=True)
    tracemalloc.start()
    try:
        assert len(build_photo_items([Upload("input", "all.zip", archive)])) == 10
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("file_count", [1, 13])
def test_large_item_with_extreme_compression_ratio_is_rejected(file_count):
    files = {f"ada/monday/{index}.obj": bytes((65 << 20) // file_count) for index in range(file_count)}
    with pytest.raises(TooLargeError, match=r"'ada/monday/.*maximum compression ratio"):
        build_capture_items([Upload("input", "all.zip", write_zip(files, compress=True))], 0)


def test_zip_with_wrong_checksum_is_rejected_at_submission():
    corrupt_zip = write_zip({"a.jpg": b"original"}).replace(b"original", b"modified")
    with pytest.raises(UnsupportedMediaError, match="CRC"):
        build_photo_items([Upload("input", "all.zip", corrupt_zip)])
