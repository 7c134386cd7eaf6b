"""Converts a reconstruction to the public `FitRecord`."""

from typing import Final

from depth_service.detection.landmarks import Landmarks
from depth_service.detection.observations import FaceObservation
from depth_service.export.expressions import describe_expression
from depth_service.geometry.cameras import Pose
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.fitted_face import FaceView
from depth_service.pipelines.photos import Reconstruction
from depth_service.quality.messages import format_warnings
from rilievo.schemas.faces import CameraRecord, FitOptions, FitRecord, PoseRecord, ScaleRecord, ViewRecord


def build_fit_record(pack: FacePack, result: Reconstruction, options: FitOptions) -> FitRecord:
    """Describe `result`, which was fitted with `pack` and `options`."""
    pairs = zip(result.capture.observations, result.face.views, strict=True)
    return FitRecord(
        method=result.method,
        model=result.face.model,
        model_sha256=result.face.model_sha256,
        face=options.face or 0,
        faces_found=result.capture.face_count,
        scale=ScaleRecord(source="ipd" if options.ipd_mm else "prior", relative_error=result.scale_error),
        ipd_mm=options.ipd_mm,
        detail=options.detail,
        views=[_build_view_record(pack, observation, view, options, result.is_video) for observation, view in pairs],
        warnings=format_warnings(result.quality),
        warning_codes=result.quality.codes,
    )


def build_pose_record(pose: Pose) -> PoseRecord:
    """Describe a head-to-camera transform."""
    (yaw, pitch, roll), rotation, translation = pose.euler_degrees, pose.rotation.tolist(), pose.translation.tolist()
    return PoseRecord(yaw=yaw, pitch=pitch, roll=roll, rotation=rotation, translation=translation)


def _build_view_record(
    pack: FacePack, observation: FaceObservation, view: FaceView, options: FitOptions, is_video: bool
) -> ViewRecord:
    features = observation.features
    (cx, cy), focal_px, width, height = view.camera.centre, view.camera.focal_px, view.camera.width, view.camera.height
    source: Final = "given" if options.focal_px else "exif" if observation.photo.focal_px else "estimated"
    if isinstance(features, Landmarks):
        landmarks = observation.to_photo_points(features.points)
    else:  # a profile view has no detected landmarks, so those of the fit are projected
        landmarks = pack.landmarks.anchors.interpolate(view.screen)
    return ViewRecord(
        box=view.box,
        confidence=features.confidence,
        landmarks=landmarks[:, :2].round(2).tolist(),
        pose=build_pose_record(view.pose),
        camera=CameraRecord(fx=focal_px, fy=focal_px, cx=cx, cy=cy, width=width, height=height, source=source),
        frame=observation.input_index if is_video else None,
        **describe_expression(view.expression),
    )
