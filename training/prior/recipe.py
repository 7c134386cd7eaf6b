"""The sizes and hyperparameters with which face packs are trained."""

from dataclasses import replace

from training.prior.batches import Augmentation
from training.prior.displacement import DisplacementConfig
from training.prior.network import Architecture
from training.prior.optimization import Schedule
from training.prior.trainer import TrainingConfig

STEP_PREFIX = "cpu"  # part of each step's name, and therefore of its seed
EXAMPLE_COUNTS = 5000, 10_000, 2000, 2000  # in the order of `TrainingConfig.mixture_weights`
# There are few real textures, so a network overfits quickly; mixup, a high learning rate and weight decay counter that.
_BASE = TrainingConfig(
    Architecture(widths=(24, 48, 64), block_counts=(0, 1, 1), hidden_size=192),
    Augmentation(mixup_fraction=0.8, regional_fraction=0.3),
    Schedule(steps=1800, learning_rate=0.006, weight_decay=0.3),
    batch_size=48,
    mixture_weights=(0.25, 0.5, 0.08, 0.17),
)
# On synthetic renders only, so that all packs can share it.
PRETRAINING = replace(
    _BASE, augmentation=Augmentation(0.6, 0.7), schedule=Schedule(1200, 0.008, 0.2), mixture_weights=(1, 0, 0, 0)
)
# This member memorises the London subjects less, which decorrelates its errors from the first one's.
_REGULARIZED = replace(
    _BASE,
    augmentation=Augmentation(1, 0.8),
    schedule=Schedule(700, 0.004, 0.2),
    mixture_weights=(0.35, 0.4, 0.03, 0.22),
)
MEMBERS = {"student": _BASE, "regularized": _REGULARIZED}  # the networks whose mean is the prior, by stage name
DISPLACEMENT = DisplacementConfig(Schedule(600, 0.015, 0.02), batch_size=32)
