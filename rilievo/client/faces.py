"""Client methods that fit photos, videos and scans, and return meshes and maps."""
# ruff: noqa: A002  # `format` is the name of the HTTP option

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, Unpack

from rilievo.arrays import Floats, Pixels
from rilievo.client import keywords, maps, results
from rilievo.client.group_operations import GroupOperation
from rilievo.client.inputs import Photos, Scans, Source, build_file_parts, build_photo_parts, build_scan_parts
from rilievo.client.results import MeshSequence, build_trimesh, fetch_file, fetch_record, read_arrays
from rilievo.client.steps import ApiRequest, Operation, Part, Steps
from rilievo.errors import InvalidRequestError
from rilievo.io.files import File
from rilievo.schemas.faces import DepthFormat, FaceRecord, MeshFormat, Region
from rilievo.schemas.groups import FaceGroup
from rilievo.schemas.names import escape_path_segment
from rilievo.schemas.sequences import SequenceFormat

if TYPE_CHECKING:
    from trimesh import Scene, Trimesh

Fitted = FaceRecord | FaceGroup


class FaceRoutes:
    """`photos` is 1 to 16 photos of one person: paths, a directory, bytes, RGB arrays or Pillow images.

    `mesh`, `mesh_file` and `fit` take a `video` of a turning head instead, and fit its best frames together.
    With `face="all"`, a method processes every face of one photo. The `FaceGroup` from `fit` then replaces the photo.
    """

    @GroupOperation["Trimesh", "Scene"]()
    def mesh(
        self,
        photos: Photos | Fitted | None = None,
        *,
        video: Source | None = None,
        **options: Unpack[keywords.Mesh],
    ) -> Steps["Trimesh | Scene"]:
        """Return the textured mesh, in millimetres, of the face in `photos` or of a record from `fit`.

        For a group, return a scene in the camera frame, with a geometry named `face_INDEX` for each face.
        """
        file = yield from _fetch_output("mesh", photos, video, format="npz", **{"compress_texture": True, **options})
        return results.build_scene(file.data) if file.extension == "zip" else build_trimesh(read_arrays(file.data))

    @Operation
    def mesh_file(
        self,
        photos: Photos | Fitted | None = None,
        format: MeshFormat = "glb",
        *,
        video: Source | None = None,
        **options: Unpack[keywords.Mesh],
    ) -> Steps[File]:
        """Return the mesh as a file in `format`. A textured OBJ is a zip archive."""
        return _fetch_output("mesh", photos, video, format=format, **options)

    @Operation
    def depth(self, photos: Photos | Fitted, **options: Unpack[keywords.Depth]) -> Steps[Floats]:
        """Return the (height, width) float32 depth map in millimetres, with NaN outside the face."""
        file = yield from _fetch_output("depth", photos, None, format="npy", **{**options, "trim": True})
        return maps.decode_depth(file.data, {} if options.get("trim") else file.headers)

    @Operation
    def depth_file(
        self, photos: Photos | Fitted, format: DepthFormat = "png", **options: Unpack[keywords.Depth]
    ) -> Steps[File]:
        """Return the depth map as a file in `format`. Its `headers` have the intrinsics and a PNG's depth offset."""
        return _fetch_output("depth", photos, format=format, **options)

    @Operation
    def preview(self, photo: Photos) -> Steps[Pixels]:
        """Return one photo as upright (height, width, 3) sRGB pixels, with at most 1600 on the longer side."""
        response = yield ApiRequest("POST", "/v1/preview", {}, build_photo_parts(photo))
        return results.decode_pixels(response.content)

    @GroupOperation[FaceRecord, FaceGroup]()
    def fit(
        self, photos: Photos | None = None, *, video: Source | None = None, **options: Unpack[keywords.Fit]
    ) -> Steps[FaceRecord | FaceGroup]:
        """Fit a face, which the server caches until `expires_at`. Other methods accept the record as `photos`."""
        request = ApiRequest("POST", "/v1/faces", options, _build_source_parts(photos, video))
        return fetch_record(FaceGroup, request) if options.get("face") == "all" else fetch_record(FaceRecord, request)

    @Operation
    def face(self, face_id: str) -> Steps[FaceRecord]:
        """Return the record of a cached face."""
        return fetch_record(FaceRecord, ApiRequest("GET", _get_face_path(face_id)))

    @Operation
    def delete_face(self, face: FaceRecord | str) -> Steps[None]:
        """Delete a face from the server's cache."""
        yield ApiRequest("DELETE", _get_face_path(face), idempotent=False)

    @Operation
    def normals(self, face: Fitted | str, **options: Unpack[keywords.Map]) -> Steps[Floats]:
        """Return (height, width, 3) unit normals: +x right, +y up, +z toward the viewer, and NaN outside the face."""
        response = yield _build_cached_request("normals", face, {**options, "trim": True})
        return maps.decode_normals(response.content, {} if options.get("trim") else response.headers)

    @Operation
    def view(self, face: FaceRecord | str, **options: Unpack[keywords.View]) -> Steps[Pixels]:
        """Render the textured face from a new direction, as (size, size, channels) uint8 pixels."""
        return results.decode_pixels((yield ApiRequest("GET", f"{_get_face_path(face)}/view", options)).content)

    @Operation
    def template(self, region: Region = "face") -> Steps["Trimesh"]:
        """Return the mean face or head in millimetres. Every fitted mesh of that `region` has its topology."""
        response = yield ApiRequest("GET", "/v1/template", {"format": "npz", "region": region})
        return build_trimesh(read_arrays(response.content))

    @Operation
    def sequence(
        self, video: Source | None = None, *, frames: Photos | None = None, **options: Unpack[keywords.Video]
    ) -> Steps[MeshSequence]:
        """Track one person's mesh, pose and expression through a `video`, or through the images in `frames`."""
        return MeshSequence.from_npz((yield from _fetch_sequence(video, frames, format="npz", **options)).data)

    @Operation
    def sequence_file(
        self,
        video: Source | None = None,
        format: SequenceFormat = "glb",
        *,
        frames: Photos | None = None,
        **options: Unpack[keywords.Video],
    ) -> Steps[File]:
        """Return the tracked sequence as an animated GLB file, an npz file, or the CSV file of Live Link Face."""
        return _fetch_sequence(video, frames, format=format, **options)

    @Operation
    def fit_scan(self, scans: Scans, **options: Unpack[keywords.ScanFit]) -> Steps[MeshSequence]:
        """Fit the template to each raw scan, point cloud or depth image. `.mesh()` returns the first as a trimesh."""
        request = ApiRequest("POST", "/v1/fits", {"format": "npz", **options}, build_scan_parts(scans))
        vertex_units = None if options.get("frame") == "scan" else "mm"
        return MeshSequence.from_npz((yield from fetch_file(request)).data, vertex_units)

    @Operation
    def fit_scan_file(
        self, scans: Scans, format: Literal["npz", "ply"] = "ply", **options: Unpack[keywords.ScanFit]
    ) -> Steps[File]:
        """Return the scan fit as a file in `format`. With several scans, PLY is a zip archive."""
        return fetch_file(ApiRequest("POST", "/v1/fits", {"format": format, **options}, build_scan_parts(scans)))


def _get_face_path(face: FaceRecord | str) -> str:
    return f"/v1/faces/{escape_path_segment(face if isinstance(face, str) else face.id)}"


def _build_cached_request(output_name: str, face: Fitted | str, options: Mapping[str, Any]) -> ApiRequest:
    if isinstance(face, FaceGroup):
        face, options = face.items[0], {**options, "face": "all"}
    return ApiRequest("GET", f"{_get_face_path(face)}/{output_name}", options)


def _fetch_output(
    output_name: str, photos: Photos | Fitted | None, video: Source | None = None, **options: Any
) -> Steps[File]:
    if isinstance(photos, Fitted) and video is None:
        return fetch_file(_build_cached_request(output_name, photos, options))
    return fetch_file(ApiRequest("POST", f"/v1/{output_name}", options, _build_source_parts(photos, video)))


def _build_source_parts(photos: Photos | Fitted | None, video: Source | None) -> list[Part]:
    if video is not None and photos is None:
        return build_file_parts("video", video)
    if video is None and not isinstance(photos, Fitted | None):
        return build_photo_parts(photos)
    raise InvalidRequestError("Pass exactly one of `photos` and `video`.")


def _fetch_sequence(video: Source | None, frames: Photos | None, **options: Any) -> Steps[File]:
    if video is not None and frames is None:
        return fetch_file(ApiRequest("POST", "/v1/sequences", options, build_file_parts("video", video)))
    if frames is not None and video is None:
        return fetch_file(ApiRequest("POST", "/v1/sequences", options, build_photo_parts(frames)))
    raise InvalidRequestError("Pass either `video` or `frames`, but not both.")
