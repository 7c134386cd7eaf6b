"""The work of `rilievo evaluate identity`, for a dataset of meshes and for one of photos and videos."""
