"""Encodes a fitted face, a gallery's neutral meshes or the template as a mesh file."""

from dataclasses import replace

import numpy as np

from depth_service.head.builder import HEAD_REJECTION, HeadBuilder, build_face_rig
from depth_service.head.model import load_head_model
from depth_service.head.shape import HeadShape
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.fitted_face import FaceView, FittedFace, NeutralMeshes
from rilievo.io.archives import write_npz
from rilievo.io.files import File
from rilievo.io.meshes.export import export_mesh, get_mesh_arrays
from rilievo.io.meshes.glb_writer import GlbWriter
from rilievo.io.meshes.mesh import Mesh
from rilievo.io.meshes.rig import Rig
from rilievo.schemas.faces import MeshOptions, TemplateOptions
from rilievo.server.cores import run_in_background


def build_mesh(face: FittedFace, options: MeshOptions, sessions: MediaPipeSessions) -> Mesh:
    """Return the mesh in mm, with the region, expression, coordinate frame and texture that `options` select."""
    view, is_seen = face.get_view(options.photo), options.expression == "seen"
    if options.region == "head":
        mesh = HeadBuilder(face, sessions.segmenter, needs_texture(options)).build_mesh(view if is_seen else None)
    else:
        vertices, texture = (view.vertices, view.texture or face.texture) if is_seen else (face.neutral, face.texture)
        mesh = Mesh(vertices, face.triangles, texture if options.texture else None)
    return replace(mesh, vertices=view.pose.to_camera(mesh.vertices)) if options.frame == "camera" else mesh


def build_rig(face: FittedFace, options: MeshOptions, sessions: MediaPipeSessions) -> Rig:
    """Return the neutral mesh with its morph targets, whose default weights are the expression in `options`."""
    if options.region == "head":
        rig = HeadBuilder(face, sessions.segmenter, options.texture).build_rig(_get_seen_view(face, options))
    else:
        rig = build_face_rig(face, _get_seen_view(face, options), face.texture if options.texture else None)
    return _transform_rig(rig, face, options)


def _encode_head_rig(face: FittedFace, options: MeshOptions, sessions: MediaPipeSessions) -> bytes:
    """Return the GLB of `build_rig`. Its morph targets take as long to write as its texture takes to build."""
    builder, view = HeadBuilder(face, sessions.segmenter, options.texture), _get_seen_view(face, options)
    get_writer = run_in_background(lambda: GlbWriter(_transform_rig(builder.build_untextured_rig(view), face, options)))
    if texture := builder.build_texture():
        get_writer().add_texture(texture)
    return get_writer().encode()


def _get_seen_view(face: FittedFace, options: MeshOptions) -> FaceView | None:
    view = face.get_view(options.photo)  # validates `photo` for either expression
    return view if options.expression == "seen" else None


def _transform_rig(rig: Rig, face: FittedFace, options: MeshOptions) -> Rig:
    if options.frame == "head":
        return rig
    view = face.get_view(options.photo)
    mesh = replace(rig.mesh, vertices=view.pose.to_camera(rig.mesh.vertices))
    return replace(rig, mesh=mesh, targets=rig.targets @ view.pose.rotation.T.astype(np.float32))


def encode_mesh(face: FittedFace, options: MeshOptions, sessions: MediaPipeSessions) -> File:
    """Encode `face` in `options.format`, with its provenance and any gallery rejection."""
    if options.blendshapes and options.region == "head":
        return File(_encode_head_rig(face, options, sessions), "glb")
    if options.blendshapes:
        return File(GlbWriter(build_rig(face, options, sessions)).encode(), "glb")
    unfit = HEAD_REJECTION if options.region == "head" else face.unfit
    labels = face.labels | ({"unfit": unfit} if unfit else {})
    mesh = build_mesh(face, options, sessions)
    return export_mesh(mesh, options.format, labels, compress_texture=options.compress_texture)


def needs_texture(options: MeshOptions) -> bool:
    """Return whether the file that `options` select contains a texture or vertex colours."""
    return options.texture and options.format != "stl"


def select_mesh_stages(options: MeshOptions) -> dict[str, bool]:
    """Return the flags of `PhotoPipeline.reconstruct` that the file of `options` needs."""
    is_npz, is_head = options.format == "npz", options.region == "head"
    single_texture = options.expression == "seen" and options.photo == 0 and not options.blendshapes
    return {
        "texture": needs_texture(options),
        "single_texture": single_texture,
        "for_gallery": is_npz,
        "for_head": is_head,
    }


def encode_neutral_meshes(meshes: NeutralMeshes) -> bytes:
    """Return the npz that the gateway forwards to the signature service."""
    vertices, triangles = meshes.vertices.astype(np.float32), meshes.triangles.astype(np.int32)
    return write_npz({"vertices": vertices, "triangles": triangles, **meshes.labels, **meshes.conditions})


def encode_template(pack: FacePack, options: TemplateOptions) -> File:
    """Encode the mean face of `pack`, or its head. Only an npz includes the UV coordinates."""
    template, labels = pack.template, {"source": "template", "model": pack.name}
    mesh, uv = Mesh(template.surface.mean, template.triangles), template.uv
    if options.region == "head":
        model = load_head_model()
        mesh, uv = model.build_mesh(HeadShape.from_face(model, mesh.vertices).points), model.uv
    if options.format == "npz":
        return File(write_npz({**get_mesh_arrays(mesh), "uv": uv, **labels}), "npz")
    return export_mesh(mesh, options.format, labels)
