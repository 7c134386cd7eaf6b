"""python -m training.measurements: rewrites the calibration. It needs the fold packs of `python -m training`."""

from depth_service.measurement.calibration import CALIBRATION_PATH
from training.context import TrainingContext
from training.measurements.regression import fit_calibration
from training.measurements.samples import collect_photo_samples, collect_scan_samples

if __name__ == "__main__":
    context = TrainingContext()
    calibration = fit_calibration(collect_photo_samples(context), collect_scan_samples(context))
    CALIBRATION_PATH.write_text(calibration.model_dump_json(indent=1) + "\n")
