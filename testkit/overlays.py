"""Joins a rig and its overlay, as a glTF viewer shows them."""

import numpy as np

from rilievo.io.meshes.mesh import Mesh, Texture
from rilievo.io.meshes.rig import Rig


def merge_overlay(rig):
    """Return one rig with the vertices of `rig`, and then those of its overlay if it has one."""
    if not rig.overlay:
        return rig
    face, overlay = rig.mesh, rig.overlay.mesh
    texture = Texture(np.r_[face.texture.uv, overlay.texture.uv], face.texture.jpeg)
    triangles = np.r_[face.triangles, overlay.triangles + len(face.vertices)]
    mesh = Mesh(np.r_[face.vertices, overlay.vertices], triangles, texture)
    return Rig(mesh, rig.target_names, np.concatenate([rig.targets, rig.overlay.targets], axis=1), rig.weights)
