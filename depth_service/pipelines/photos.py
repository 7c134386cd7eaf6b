"""The photo pipeline: decode, detect, fit, assess quality, build the texture and displace."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from depth_service.detection.detector import FaceDetector
from depth_service.detection.observations import Capture, detect_faces
from depth_service.embedding.crops import crop_face
from depth_service.embedding.embedder import FaceEmbedder
from depth_service.embedding.person_check import require_same_person
from depth_service.fitting.guided import FitResult, GuidedFitter, SingleViewFit
from depth_service.fitting.multiview.joint_fit import JointFitter
from depth_service.fitting.prior.shape_prior import load_shape_prior
from depth_service.fitting.rectification import Intrinsics, Rectifier
from depth_service.fitting.unwrapping import prefetch_level
from depth_service.fitting.view import ViewParameters
from depth_service.geometry.cameras import Pose
from depth_service.head.crops import add_head_crops
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.io.images import MAX_RETAINED_PIXELS, decode_image
from depth_service.morphable_model.face_pack import FacePack
from depth_service.morphable_model.fitted_face import Expression, FaceView, FittedFace
from depth_service.pipelines.expressions import ExpressionStage, find_hidden_regions
from depth_service.quality.issues import IssueCode, QualityIssue, QualityReport
from depth_service.quality.messages import format_issue
from depth_service.quality.photos import assess_quality, find_gallery_issue, require_one_person
from depth_service.texture.builder import TextureBuilder
from rilievo.arrays import Floats
from rilievo.errors import InvalidRequestError, TooLargeError
from rilievo.schemas.faces import MAX_PHOTOS, FitOptions, Method
from rilievo.server.cores import run_in_background
from rilievo.server.timing import time_stage

if TYPE_CHECKING:
    from depth_service.sparse_coding.method import DictionaryMethod

# The short side of the pyramid level that is decoded first. Stereo matching needs the higher resolution.
_SINGLE_VIEW_PX, _MULTI_VIEW_PX = 320, 640


@dataclass(frozen=True)
class Reconstruction:
    """The output of the photo pipeline."""

    face: FittedFace
    method: Method
    capture: Capture
    quality: QualityReport
    scale_error: float  # relative
    is_video: bool = False  # whether the observations are key frames


@dataclass(frozen=True)
class PhotoPipeline:
    """Reconstructs faces with one pack. It is thread-safe."""

    sessions: MediaPipeSessions
    fitter: GuidedFitter
    texture_builder: TextureBuilder
    expressions: ExpressionStage
    dictionaries: "DictionaryMethod | None" = None  # if set, displacement uses one of the paper's methods
    find_embedder: Callable[[], FaceEmbedder | None] = lambda: None  # the built-in one, if its weights are present

    @classmethod
    def from_pack(cls, sessions: MediaPipeSessions, pack: FacePack, *, is_trusted: bool = True) -> "PhotoPipeline":
        """Construct the solvers and ONNX sessions of `pack`. Unless `is_trusted`, its networks are validated first."""
        joint_fitter = JointFitter(pack.template, pack.full_landmark_model)
        fitter = GuidedFitter(pack, load_shape_prior(pack, is_trusted=is_trusted), joint_fitter)
        return cls(sessions, fitter, TextureBuilder(pack), ExpressionStage.from_pack(sessions, pack))

    @property
    def pack(self) -> FacePack:
        """The face pack that is fitted."""
        return self.fitter.pack

    def reconstruct(
        self,
        files: Sequence[bytes] | Capture,
        options: FitOptions,
        *,
        texture: bool,
        single_texture: bool = False,
        count_faces: bool = False,
        for_gallery: bool = False,
        for_head: bool = False,
    ) -> Reconstruction:
        """Run all stages on the image files of one subject. The flags cost time, and do not change the shape.

        Args:
            files: From 1 to `MAX_PHOTOS` encoded images, or the faces that were already detected in a video.
            options: The options of the fit.
            texture: Whether to build the texture.
            single_texture: Whether to build only the texture with the first photo's expression, as `face.texture`.
            count_faces: Whether to count the other faces in each image.
            for_gallery: Whether to set `face.unfit` if a gallery must reject the mesh.
            for_head: Whether to give each view the crop that a whole head needs.
        """
        template, method = self.pack.template, self._resolve_method(options)
        detect = partial(self.detect, options=options, count_faces=count_faces, prefetch=texture)
        capture = files if isinstance(files, Capture) else detect(files)
        with time_stage("fit"):
            result, quality = self.fit(capture, options)
            neutral = template.compute_neutral(result.identity)
            posed_views, expressions = self.expressions.solve_capture(capture, result, quality, neutral)
            expressive = [template.add_expression(neutral, view.expression) for view in posed_views]
            fitted_images = list(zip(capture.images, posed_views, expressive, strict=True))
        with time_stage("texture"):
            textures = None
            if texture:
                occlusions = [find_hidden_regions(face, quality) for face in capture.observations]
                textures = self.texture_builder.build_textures(fitted_images, occlusions, is_single=single_texture)
            uv_texture, view_textures = textures or (None, [None] * len(fitted_images))
        with time_stage("relief"):
            if self.dictionaries:
                neutral, expressive = self.dictionaries.displace_face(neutral, fitted_images, method == "reference")
            elif options.detail:
                offsets = self.fitter.compute_displacement(capture, result)
                neutral, expressive = neutral + offsets, [vertices + offsets for vertices in expressive]
        # Scaling the face and its distance by one factor leaves the projection unchanged.
        scale, scale_error = self.expressions.compute_scale(capture, posed_views, expressions, neutral, options.ipd_mm)
        views = build_face_views(capture, posed_views, expressive, expressions, scale)
        views = tuple(replace(view, texture=texture) for view, texture in zip(views, view_textures, strict=True))
        issue = self._find_gallery_issue(capture, quality, options) if for_gallery else None
        model, unfit = self.dictionaries or self.pack, format_issue(issue) if issue else None
        face = FittedFace(model.name, model.sha256, scale * neutral, template.triangles, views, uv_texture, unfit)
        face = replace(add_head_crops(face, capture.observations) if for_head else face, scale=scale)
        return Reconstruction(face, method, capture, quality, scale_error)

    def detect(
        self,
        files: Sequence[bytes],
        options: FitOptions,
        *,
        count_faces: bool,
        multi_pass: bool = False,
        prefetch: bool = False,
    ) -> Capture:
        """Decode the image files and detect the face that `options.face` selects in each.

        `multi_pass` always runs the landmark network at least twice. That reduces the variance of a mesh, but hardly
        its error. `prefetch` decodes the pixels of a texture meanwhile.
        """
        if not (count := len(files)):
            raise InvalidRequestError("No photo was received. Send one in the multipart field 'image', or as the body.")
        if count > MAX_PHOTOS:
            raise TooLargeError(f"Field 'image' has {count} files; the maximum is {MAX_PHOTOS}, all of one person.")
        labels = ["The image"] if count == 1 else [f"Image {index + 1} of {count}" for index in range(count)]
        side_px = _SINGLE_VIEW_PX if count == 1 else _MULTI_VIEW_PX
        max_pixels = min(MAX_RETAINED_PIXELS, 2 * MAX_RETAINED_PIXELS // count)  # all images are in memory at once
        images = (
            decode_image(data, label, short_side_px=side_px, max_retained_pixels=max_pixels)
            for data, label in zip(files, labels, strict=True)
        )
        images = (prefetch_level(image) if prefetch else image for image in images)
        single_pass = count == 1 and not multi_pass
        detector = FaceDetector(self.sessions, self.pack.landmarks, single_pass=single_pass)
        with time_stage("find"):
            capture = detect_faces(detector, images, labels, options.face, count_all=count_faces)
            intrinsics = Intrinsics(options.focal_px, options.cx, options.cy)
            return Rectifier(detector, self.pack.landmark_model).rectify_capture(capture, intrinsics)

    def fit(self, capture: Capture, options: FitOptions) -> tuple[FitResult, QualityReport]:
        """Fit a capture and assess the fit. Several views are refined jointly, while the person is checked."""
        result = self.fitter.fit_capture(capture, options.focal_px, detail=options.detail)
        quality = assess_quality(capture, result, self.pack.landmarks.network, options.face)
        if len(capture.observations) > 1:
            fits = result.single_view_fits if options.check_person else ()
            wait_for_check = run_in_background(lambda: self.check_person(capture, fits))
            try:
                result = self.fitter.refine_jointly(capture, result, options.focal_px)
            finally:
                wait_for_check()  # two people explain a failed fit, so this error replaces that one
        return result, quality

    def check_person(self, capture: Capture, fits: Sequence[SingleViewFit]) -> None:
        """Raise `IdentityMismatchError` for different people. Without the embedding weights, compare their shapes."""
        if len(fits) > 1 and (embedder := self.find_embedder()):
            faces = capture.landmark_observations
            require_same_person(embedder, [crop_face(face.image, face.landmarks, face.label) for face in faces])
        elif len(fits) > 1 and self.pack.prior_weights:
            require_one_person(capture, fits, self.pack.prior_weights.precision)

    def _find_gallery_issue(self, capture: Capture, quality: QualityReport, options: FitOptions) -> QualityIssue | None:
        if len(capture.observations) > 1:
            return QualityIssue(IssueCode.MULTI_VIEW_MESH, len(capture.observations), 1)
        if not (options.detail or self.dictionaries):
            return QualityIssue(IssueCode.DETAIL_DISABLED)
        return find_gallery_issue(capture.observations[0], quality)

    def _resolve_method(self, options: FitOptions) -> Method:
        if not self.dictionaries:
            return "guided"
        trained_method = self.dictionaries.method
        if options.method not in ("guided", "reference", trained_method):
            raise InvalidRequestError(f"That pack was trained for method={trained_method}, not {options.method}.")
        return "reference" if options.method == "reference" else trained_method


def build_face_views(
    capture: Capture,
    views: Sequence[ViewParameters],
    vertices: Sequence[Floats],
    expressions: Sequence[Expression | None],
    scale: float,
) -> tuple[FaceView, ...]:
    """Return each fitted view in the camera of its photo, with its (V, 3) `vertices` and distance times `scale`."""
    face_views = []
    for seen, view, points, expression in zip(capture.observations, views, vertices, expressions, strict=True):
        pose, camera = seen.to_photo_view(Pose(view.rotation, scale * view.pose.translation), view.camera)
        face_views.append(FaceView(scale * points, pose, camera, expression))
    return tuple(face_views)
