"""The scan pipeline: read, fit and assess quality."""

from collections.abc import Sequence

from depth_service.fitting.scans.fitter import ScanFit, ScanFitter
from depth_service.io.scans import list_scan_files, read_scan
from depth_service.morphable_model.face_pack import FacePack
from depth_service.quality.issues import IssueCode, QualityIssue, QualityReport
from depth_service.quality.messages import format_issue
from depth_service.quality.scans import (
    DEFAULT_SCAN_LABEL,
    assess_scan_quality,
    compute_unit_factors,
    find_scan_defect,
    grade_scan_fit,
)
from rilievo.errors import BadFitError
from rilievo.io.bundles import NamedFile, format_file_label
from rilievo.io.meshes.mesh import Mesh
from rilievo.schemas.scans import DepthCamera
from rilievo.server.scheduler import run_checkpoint
from rilievo.server.timing import time_stage

# A failed search of every scale is the slowest case. After this many in a request, one scale is searched.
_MAX_FULL_SEARCH_FAILURES = 10


class ScanPipeline:
    """Fits the template of one pack to scans. It is thread-safe."""

    def __init__(self, pack: FacePack) -> None:
        self.pack, self._fitter = pack, ScanFitter(pack.template, grade_scan_fit)

    def fit_scan(self, scan: Mesh) -> ScanFit:
        """Fit one mesh or point cloud in any unit, or raise `BadFitError` if it has no acceptable face."""
        outcome = _check_fit(self._fitter.fit(scan), 0, DEFAULT_SCAN_LABEL, IssueCode.NO_FACE)
        if isinstance(outcome, QualityIssue):
            raise BadFitError(format_issue(outcome))
        return outcome

    def fit_scans(self, files: Sequence[NamedFile], camera: DepthCamera) -> tuple[list[ScanFit | None], QualityReport]:
        """Fit a sequence of scan files, starting each fit from the previous one.

        Returns:
            A fit for each scan, or None if it has no acceptable face; and a report with the reason for each None.

        Raises:
            BadFitError: If no scan has an acceptable face.
        """
        fits, issues, previous, failure_count = list[ScanFit | None](), list[QualityIssue](), None, 0
        fitted_labels: dict[int, str] = {}
        for index, (name, data) in enumerate(list_scan_files(files, camera)):
            run_checkpoint()
            label = format_file_label(name, DEFAULT_SCAN_LABEL if len(files) == 1 else f"Scan {index + 1}")
            with time_stage("read"):
                scan = read_scan(data, label, camera)
            single_scale = failure_count >= _MAX_FULL_SEARCH_FAILURES
            with time_stage("fit"):
                fit = self._fitter.fit(scan, previous, single_scale=single_scale)
            outcome = _check_fit(fit, index, label, IssueCode.NO_FACE_AT_SCALE if single_scale else IssueCode.NO_FACE)
            if isinstance(outcome, QualityIssue):
                fits.append(None)
                issues.append(outcome)
                failure_count += 1
            else:
                fits.append(previous := outcome)
                fitted_labels[index] = label
                issues += assess_scan_quality(outcome.metrics, index, label)
        if previous is None:
            raise BadFitError(format_issue(issues[0]))
        pairs = zip(compute_unit_factors([fit for fit in fits if fit]), fitted_labels.items(), strict=True)
        issues += [QualityIssue(IssueCode.INCONSISTENT_UNIT, factor, 1, *scan) for factor, scan in pairs if factor != 1]
        return fits, QualityReport(issues)


def _check_fit(fit: ScanFit | None, index: int, label: str, missing_code: IssueCode) -> ScanFit | QualityIssue:
    """Return `fit` if it is acceptable, and otherwise the reason why not."""
    if fit is None:
        return QualityIssue(missing_code, input_index=index, label=label)
    return find_scan_defect(fit.metrics, index, label) or fit
