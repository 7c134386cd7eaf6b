"""Serialises a fitted face to the zip archive that the gateway caches. The member names are a stored format."""

from dataclasses import replace

import numpy as np

from depth_service.export.expressions import read_expression
from depth_service.geometry.cameras import Camera, Pose
from depth_service.morphable_model.fitted_face import FaceView, FittedFace, HeadCrop
from rilievo.io.archives import read_npy, read_npz, read_zip, write_npy, write_npz, write_zip
from rilievo.io.meshes.mesh import Texture
from rilievo.schemas.faces import FitRecord

_LABEL, _GALLERY_MEMBER = "The face model", "gallery.npz"


def encode_face(face: FittedFace, record: FitRecord) -> bytes:
    """Return the archive of `face`. Its poses and cameras are stored only in `record`."""
    vertices = np.array([face.neutral, *(view.vertices for view in face.views)], np.float32)
    files = {
        "record.json": record.model_dump_json().encode(),
        "vertices.npy": write_npy(vertices),
        "triangles.npy": write_npy(face.triangles.astype(np.min_scalar_type(len(face.neutral)))),
    }
    if face.texture:
        files |= {"uv.npy": write_npy(face.texture.uv), "texture.jpg": face.texture.jpeg}
    files |= {f"texture-{index}.jpg": view.texture.jpeg for index, view in enumerate(face.views) if view.texture}
    if face.unfit:
        files["unfit.txt"] = face.unfit.encode()
    if face.single_view_meshes is not None:
        files["each_alone.npy"] = write_npy(face.single_view_meshes.astype(np.float32))
    if face.gallery_arrays:
        files[_GALLERY_MEMBER] = write_npz(face.gallery_arrays)
    if face.scale != 1:
        files["scale.npy"] = write_npy(np.array(face.scale))
    for index, crop in enumerate(view.crop for view in face.views):
        if crop:
            files |= {f"crop_{index}.jpg": crop.jpeg, f"crop_{index}.npy": write_npy(crop.from_photo)}
    return write_zip(files)


def decode_gallery_face(data: bytes) -> FittedFace:
    """Like `decode_face`, but also read `gallery_arrays`, which rendering does not need."""
    member = read_zip(data, _LABEL).get(_GALLERY_MEMBER)
    return replace(decode_face(data), gallery_arrays=read_npz(member, _LABEL) if member else {})


def decode_record(data: bytes) -> FitRecord:
    """Read only the record of an archive."""
    return FitRecord.model_validate_json(read_zip(data, _LABEL)["record.json"])


def decode_face(data: bytes) -> FittedFace:
    """Read an archive that `encode_face` wrote, in this release or an earlier one."""
    files = read_zip(data, _LABEL)
    record = FitRecord.model_validate_json(files["record.json"])
    arrays = {name: read_npy(content, _LABEL) for name, content in files.items() if name.endswith(".npy")}
    neutral, *expressive = arrays["vertices.npy"]
    textures = {name: Texture(arrays["uv.npy"], content) for name, content in files.items() if name.endswith(".jpg")}
    views = []
    for index, (vertices, view) in enumerate(zip(expressive, record.views, strict=True)):
        pose = Pose(np.array(view.pose.rotation), np.array(view.pose.translation))
        camera = Camera(view.camera.fx, view.camera.width, view.camera.height, (view.camera.cx, view.camera.cy))
        crop = HeadCrop(jpeg, arrays[f"crop_{index}.npy"]) if (jpeg := files.get(f"crop_{index}.jpg")) else None
        views.append(
            FaceView(vertices, pose, camera, read_expression(view), textures.get(f"texture-{index}.jpg"), crop)
        )
    texture = textures.get("texture.jpg")
    unfit = files["unfit.txt"].decode() if "unfit.txt" in files else None
    triangles, meshes = arrays["triangles.npy"].astype(np.int32), arrays.get("each_alone.npy")
    scale = float(arrays.get("scale.npy", 1))
    return FittedFace(
        record.model, record.model_sha256, neutral, triangles, tuple(views), texture, unfit, meshes, scale=scale
    )
