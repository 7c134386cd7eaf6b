"""`rilievo mesh`: converts photos to textured meshes."""

from typing import get_args

import click

from rilievo.io.directories import PHOTO_SUFFIXES, VIDEO_SUFFIXES
from rilievo.schemas.faces import MeshFormat, PhotoToMeshOptions
from rilievo_cli.batch import Batch, Task, TaskResult, add_batch_options
from rilievo_cli.engine import open_engine

_FORMATS = {name: name for name in get_args(MeshFormat)}
_GROUP_FORMATS = dict.fromkeys(_FORMATS, "zip") | {"glb": "glb"}


@click.command()
@add_batch_options(
    "photo", PHOTO_SUFFIXES, _FORMATS, PhotoToMeshOptions, together="one person", group_formats=_GROUP_FORMATS
)
def command(batch: Batch, options: PhotoToMeshOptions, model: str | None) -> None:
    """Compute a textured 3D mesh of the face in each photo.

    PHOTO is a file or a directory. No server is needed. OBJ output includes an MTL file and a texture image.
    A video of a turning head, named as a file, gives one mesh from its best frames.
    With --face all, a GLB is one scene. Another format is a zip with a mesh for each face.

    \b
    Examples:
      rilievo mesh ada.jpg -o ada.glb
      rilievo mesh ada.jpg --region head --blendshapes -o ada.glb
      rilievo mesh photos/ -o meshes/ --format obj
      rilievo mesh left.jpg front.jpg right.jpg --together -o ada.ply
      rilievo mesh selfie.mp4 -o ada.glb
      rilievo mesh team.jpg --face all -o team.glb
    """
    engine, pack_sha256 = open_engine(model)

    from depth_service.export.meshes import build_mesh, encode_mesh, select_mesh_stages
    from rilievo.io.meshes.export import encode_obj_files

    def process_task(task: Task) -> TaskResult:
        files, flags = task.read_files(), select_mesh_stages(options)
        pipeline, photos = engine.get_pipeline(pack_sha256, options.method), [data for _, data in files]
        if task.inputs[0].suffix.lower() in set(VIDEO_SUFFIXES) - set(PHOTO_SUFFIXES):
            from depth_service.pipelines.selfie_video import open_selfie_video, reconstruct_source

            video = open_selfie_video(engine, files, options, pack_sha256)
            result = reconstruct_source(pipeline, video, options, **flags)
        elif options.face == "all":
            from depth_service.export.groups import encode_scene, get_max_face_count
            from depth_service.pipelines.groups import reconstruct_group

            group, quality = reconstruct_group(pipeline, photos, options, get_max_face_count(options), **flags)
            return TaskResult(encode_scene(group.results, group.manifest, options, pipeline.sessions).data, quality)
        else:
            result = pipeline.reconstruct(photos, options, **flags)
        if options.format != "obj":
            return TaskResult(encode_mesh(result.face, options, pipeline.sessions).data, result.quality)
        sidecars = encode_obj_files(build_mesh(result.face, options, pipeline.sessions), task.output.stem)
        return TaskResult(sidecars.pop(f"{task.output.stem}.obj"), result.quality, sidecars=sidecars)

    batch.run(process_task)
