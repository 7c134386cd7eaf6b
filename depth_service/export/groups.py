"""Encodes the faces of one photo together: as a GLB scene, or as a mesh file for each."""

from collections.abc import Iterator, Mapping

from depth_service.export.meshes import build_mesh, build_rig, encode_mesh
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.morphable_model.fitted_face import FittedFace
from rilievo.errors import TooLargeError
from rilievo.io.archives import write_zip
from rilievo.io.files import File
from rilievo.io.meshes.export import encode_obj_files
from rilievo.io.meshes.glb_writer import GlbWriter
from rilievo.schemas.faces import MAX_FACES, MAX_HEADS, MeshOptions
from rilievo.schemas.groups import GroupManifest
from rilievo.server.scheduler import run_checkpoint


def get_max_face_count(options: MeshOptions) -> int:
    """Return the most faces that one file may hold. Heads and morph targets take many times the space of a face."""
    return MAX_HEADS if options.region == "head" or options.blendshapes else MAX_FACES


def encode_scene(
    faces: Mapping[int, FittedFace], manifest: GroupManifest, options: MeshOptions, sessions: MediaPipeSessions
) -> File:
    """Encode `faces`, by index, as one GLB with a root node for each, or as a zip for another `options.format`."""
    if len(faces) > (max_count := get_max_face_count(options)):
        raise TooLargeError(f"The photo has {len(faces)} faces; the maximum for these options is {max_count}.")
    if options.format != "glb":
        return File(write_zip(_iter_mesh_files(faces, options, sessions), compress=options.format == "obj"), "zip")
    writer, build, options = GlbWriter(), build_rig if options.blendshapes else build_mesh, _default_to_camera(options)
    for index, face in faces.items():
        run_checkpoint()
        writer.add_root(build(face, options, sessions), f"face_{index}")["extras"] = {"face": index}
    camera, entries = next(iter(faces.values())).views[0].camera, [face.model_dump() for face in manifest.list_faces()]
    writer.document["scenes"][0]["extras"] = {"width": camera.width, "height": camera.height, "faces": entries}
    return File(writer.encode(), "glb")


def _iter_mesh_files(
    faces: Mapping[int, FittedFace], options: MeshOptions, sessions: MediaPipeSessions
) -> Iterator[tuple[str, bytes]]:
    """Yield the name face_INDEX.EXTENSION and the contents of each face's mesh, and the sidecar files of an OBJ."""
    options = _default_to_camera(options)
    for index, face in faces.items():
        run_checkpoint()
        if options.format == "obj":
            yield from encode_obj_files(build_mesh(face, options, sessions), f"face_{index}").items()
        else:
            yield f"face_{index}.{options.format}", encode_mesh(face, options, sessions).data


def _default_to_camera(options: MeshOptions) -> MeshOptions:
    return options if "frame" in options.model_fields_set else options.model_copy(update={"frame": "camera"})
