"""Shared inputs and the step cache. Steps are seeded by name and cached on disk, so an interrupted run resumes."""

import multiprocessing
import pickle
import time
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np

from depth_service.inference.sessions import MediaPipeSessions
from rilievo.arrays import Floats
from rilievo.server.cores import count_usable_cores
from rilievo.settings import Settings
from training.facekit import FaceKit
from training.render.ambient_occlusion import AmbientOcclusion
from training.render.head import Head, build_head
from training.render.light import load_skies
from training.template.build import TemplateOnKit, build_template

Result = TypeVar("Result")
ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class TrainingContext:
    """The directories and seed of a training run, with lazily loaded resources that steps share."""

    data_dir: Path = ROOT.parent / "shared" / "data"
    work_dir: Path = ROOT / "build" / "training"
    seed: int = 0

    def run_step(self, name: str, compute: Callable[[np.random.Generator], Result]) -> Result:
        """Return `compute(rng)`, cached in `work_dir`. Delete `{name}.pickle` there to recompute it.

        The generator is seeded with `seed` and the CRC-32 of `name`, so renaming a step changes its result.
        """
        path = self.work_dir / f"{name}.pickle"
        if not path.exists():
            start = time.monotonic()
            pickled = pickle.dumps(compute(np.random.default_rng([self.seed, zlib.crc32(name.encode())])))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".part").write_bytes(pickled)
            path.with_suffix(".part").replace(path)
            print(f"{name}: {time.monotonic() - start:.0f} s", flush=True)
        result: Result = pickle.loads(path.read_bytes())
        return result

    def run_steps(self, steps: Mapping[str, Callable[[np.random.Generator], Result]]) -> list[Result]:
        """Return the results of `run_step` for each name in `steps`, computed by one forked process per core.

        Load the resources that the steps share before this call, so that the processes inherit them.
        """
        pending = [name for name in steps if not (self.work_dir / f"{name}.pickle").exists()]
        process_count = min(count_usable_cores(), len(pending))

        def run_share(index: int) -> None:
            for name in pending[index::process_count]:
                self.run_step(name, steps[name])

        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=run_share, args=(index,)) for index in range(process_count)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        # A step that failed in a process runs again here, and raises its exception.
        return [self.run_step(name, compute) for name, compute in steps.items()]

    def get_fold_pack_path(self, fold: int) -> Path:
        """Return the path of the face pack trained without the London subjects of `fold`."""
        return self.work_dir / f"face-without-fold-{fold}.pack"

    @cached_property
    def kit(self) -> FaceKit:
        """The ICT-FaceKit model."""
        return FaceKit.load(self.data_dir)

    @cached_property
    def skies(self) -> list[Floats]:
        """Environment maps, each (8, 16, 3) linear RGB."""
        return load_skies(self.data_dir)

    @cached_property
    def sessions(self) -> MediaPipeSessions:
        """The face detection and landmark networks."""
        return MediaPipeSessions.load(Settings().weights_dir)

    @cached_property
    def kit_template(self) -> TemplateOnKit:
        """The face template, as a cached step."""
        return self.run_step("template", lambda rng: build_template(self.kit, rng))

    @cached_property
    def ambient_occlusion(self) -> AmbientOcclusion:
        """The ambient occlusion model of `head`."""
        return AmbientOcclusion(self.head)

    @cached_property
    def head(self) -> Head:
        """The whole head around the template, as a cached step."""
        return self.run_step("head", lambda _: build_head(self.kit, self.kit_template))
