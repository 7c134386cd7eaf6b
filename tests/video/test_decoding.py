"""Video decoding: containers, timestamps, orientation and invalid input."""

import io
import socket
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from depth_service.io.pyramid import RegionOfInterest
from depth_service.io.video import StreamDamage, open_image_sequence, open_video
from rilievo.errors import RilievoError, UnsupportedMediaError
from rilievo.io.archives import write_zip
from testkit.clips import encode_video, generate_moving_frames
from testkit.photos import encode_image, load_sample_image, make_blank_photo

SQUARE = np.kron(np.random.default_rng(0).integers(30, 220, (4, 4, 1), np.uint8), np.ones((16, 16, 3), np.uint8))
ROLLING_FRAMES = [np.roll(SQUARE, 3 * index, 1) for index in range(20)]
FUZZED_FORMATS = [("mp4", "libx264"), ("webm", "libvpx"), ("avi", "mpeg4"), ("gif", "gif")]
OTHER_CONTAINERS = [("matroska", "libx264"), ("mpegts", "libx264")]
OTHER_CODECS = [("mov", "libx265"), ("webm", "libvpx-vp9"), ("avi", "mjpeg"), ("mpeg", "mpeg2video")]


def decode_frames(data):
    video = open_video(data, 1000)
    return list(video.frames), video


def get_pixels(image):
    return image.crop(RegionOfInterest(31.5, 31.5, 64), 64).astype(int)


@pytest.mark.parametrize(("container", "codec"), [*FUZZED_FORMATS, *OTHER_CONTAINERS, *OTHER_CODECS])
def test_every_format_decodes_frames_and_timestamps(container, codec):
    images = [np.roll(SQUARE, offset, 1) for offset in range(6)]
    frames, video = decode_frames(encode_video(images, container, codec, fps=25))
    assert (len(frames), video.frame_count, video.damage) == (6, 6, StreamDamage())
    np.testing.assert_allclose([frame.time_s for frame in frames], np.arange(6) / 25, atol=1e-3)
    assert np.abs(get_pixels(frames[5].image) - images[5]).mean() < (25 if codec == "gif" else 6)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_rotation_is_applied(degrees, mirrored):
    data = encode_video([SQUARE] * 2, prepare=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    upright = np.rot90(SQUARE, degrees // 90)[:, :: -1 if mirrored else 1]
    assert np.abs(get_pixels(decode_frames(data)[0][1].image) - upright).mean() < 4


def test_sample_aspect_ratio_is_applied():
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    image = decode_frames(encode_video([SQUARE] * 2, prepare=set_aspect_ratio))[0][0].image
    assert (image.width, image.height) == (96, 64)


def test_live_webm_with_variable_frame_rate_and_no_duration_is_decoded():
    times_ms = [500, 533, 590, 800, 817, 1400]
    frames, video = decode_frames(encode_video([SQUARE] * 6, "webm", "libvpx", times_ms=times_ms, live=True))
    assert video.frame_count == 6
    np.testing.assert_allclose([1000 * frame.time_s + 500 for frame in frames], times_ms)


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_video_with_non_utf8_metadata_is_decoded(container):
    def set_titles(stream):
        stream.container.metadata["title"] = stream.metadata["title"] = stream.metadata["handler_name"] = "Cafe title"

    data = encode_video([SQUARE] * 2, container, "mpeg4", prepare=set_titles)
    assert b"Cafe title" in data
    assert len(decode_frames(data.replace(b"Cafe title", "Café title".encode("latin-1")))[0]) == 2


@pytest.mark.parametrize("second_start_ms", [0, 3_600_000])
def test_timestamps_continue_across_concatenated_streams(second_start_ms):
    segments = (
        encode_video([SQUARE] * 4, "mpegts", fps=25, times_ms=range(start_ms, start_ms + 160, 40))
        for start_ms in (0, second_start_ms)
    )
    frames, _ = decode_frames(b"".join(segments))
    np.testing.assert_allclose([frame.time_s for frame in frames], np.arange(8) / 25, atol=1e-3)


@pytest.mark.parametrize("container", ["avi", "mp4"])
def test_b_frames_do_not_change_the_times(container):
    data = encode_video(ROLLING_FRAMES, container, fps=25, **{"x264-params": "bframes=3:b-adapt=0:scenecut=0"})
    np.testing.assert_allclose([frame.time_s for frame in decode_frames(data)[0]], np.arange(20) / 25, atol=1e-3)


def test_repeated_timestamp_does_not_delay_later_frames():
    data = encode_video([SQUARE] * 5, "webm", "libvpx", times_ms=[0, 40, 80, 120, 160], live=True)
    block_headers = [b"\x81" + time_ms.to_bytes(2) + b"\0" for time_ms in (80, 40)]  # track, timestamp and flags
    times_s = [frame.time_s for frame in decode_frames(data.replace(*block_headers))[0]]
    np.testing.assert_allclose(times_s, [0, 0.04, 0.04, 0.12, 0.16], atol=1e-4)
    assert min(np.diff(times_s)) > 0


@pytest.mark.parametrize(("container", "codec"), [*FUZZED_FORMATS[1:], ("matroska", "libx264")])
def test_truncated_video_gives_its_first_frames_and_is_reported(container, codec):
    data = encode_video(ROLLING_FRAMES, container, codec)
    frames, video = decode_frames(data[: len(data) * 4 // 5])
    assert (0 < len(frames) < 20, video.damage.is_truncated) == (True, True)
    assert decode_frames(encode_video(ROLLING_FRAMES, container, codec, live=True))[1].damage == StreamDamage()


def test_frame_with_concealed_errors_is_returned_and_reported():
    data = encode_video(ROLLING_FRAMES, "mpegts", "mpeg2video", g="1")
    frames, video = decode_frames(data[:-188])  # without the last transport packet
    assert (len(frames), video.damage) == (20, StreamDamage(corrupt_frame_count=1))


def test_poster_frame_before_the_video_is_skipped():
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as file:
        streams = [file.add_stream("mpeg4", 25, width=64, height=64) for _ in range(2)]
        for stream, frame_count in zip(streams, (1, 5), strict=True):
            for frame in [*(av.VideoFrame.from_ndarray(SQUARE) for _ in range(frame_count)), None]:
                file.mux(stream.encode(frame))
    assert len(decode_frames(buffer.getvalue())[0]) == 5


def test_playlist_is_rejected_without_opening_its_targets(tmp_path):
    (tmp_path / "real.ts").write_bytes(encode_video([SQUARE] * 2, "mpegts"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in (tmp_path / "real.ts", f"http://127.0.0.1:{listener.getsockname()[1]}/real.ts"):
            playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
            for text in (playlist, f"ffconcat version 1.0\nfile '{target}'\n"):
                with pytest.raises(UnsupportedMediaError, match="not a complete MP4"):
                    decode_frames(text.encode())
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_non_video_input_raises_unsupported_media():
    audio = io.BytesIO()
    with wave.open(audio, "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(1600))
    for data in (b"x", make_blank_photo(), audio.getvalue(), encode_video([SQUARE] * 3)[:900]):
        with pytest.raises(UnsupportedMediaError):
            decode_frames(data)


@pytest.mark.parametrize(("container", "codec"), FUZZED_FORMATS)
def test_corrupted_video_gives_increasing_timestamps_or_client_error(container, codec):
    original = encode_video([frame[::4, ::4][:64] for frame in generate_moving_frames()], container, codec)
    rng = np.random.default_rng(1)
    for _ in range(40):
        data = np.frombuffer(original, np.uint8).copy()
        data[rng.integers(len(data), size=6)] = rng.integers(256, size=6)
        try:
            frames = decode_frames(data[: rng.choice([len(data), rng.integers(len(data))])].tobytes())[0]
        except RilievoError as error:
            assert error.status < 500  # noqa: PT017
        else:
            assert (np.diff([frame.time_s for frame in frames]) > 0).all()


def test_zipped_frames_are_in_natural_order():
    image = load_sample_image()
    files = {f"frames/f{width}.png": encode_image(image.resize((width, 8)), "PNG") for width in (10, 9, 100)}
    video = open_image_sequence([("frames.zip", write_zip(files | {"__MACOSX/._f1.png": b"", "notes.txt": b""}))], 10)
    assert [(frame.time_s, frame.image.width) for frame in video.frames] == [(0, 9), (0.1, 10), (0.2, 100)]


def test_frames_named_by_unix_time_are_in_time_order():
    names = ["1712345678.0625.png", "1712345678.25.png", "1712345678.5.png", "1712345679.125.png"]
    files = [(name, encode_image(Image.new("L", (width, 8)), "PNG")) for width, name in enumerate(names, 8)]
    assert [frame.image.width for frame in open_image_sequence(files[::-1], 10).frames] == [8, 9, 10, 11]
