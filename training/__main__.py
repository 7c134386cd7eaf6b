"""python -m training: rebuilds the face pack in `models/`, and the packs for cross-validation in `build/training/`."""

import argparse

from rilievo.io.packs import DEFAULT_FACE_PACK, SUFFIX
from training.context import ROOT, TrainingContext
from training.prior.packs import train_packs

if __name__ == "__main__":
    argparse.ArgumentParser(prog="python -m training", description=__doc__).parse_args()
    (ROOT / "models" / f"{DEFAULT_FACE_PACK}{SUFFIX}").write_bytes(train_packs(TrainingContext()))
