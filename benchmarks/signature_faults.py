"""Galleries under crashes, a full disk and corrupt files. It starts its own services on loopback.

python -m benchmarks.signature_faults kill [--postgres]   # 100 rounds of kill -9: 5 minutes
python -m benchmarks.signature_faults disk DIRECTORY      # fills that file system, so use a small, dedicated one
python -m benchmarks.signature_faults fuzz                # 1 minute; NUMBA_BOUNDSCHECK=1 checks the kernels too
"""

import random
import shutil
import tempfile
from contextlib import nullcontext
from pathlib import Path

import click

from testkit import fuzzing
from testkit.gallery_faults import assert_database_intact, fill_disk, run_kill_rounds, run_signature_service
from testkit.postgres import create_database, run_postgres

MAX_DISK_BYTES, FREE_BYTES = 256 << 20, 1 << 20

main = click.Group(help=__doc__)


@main.command("kill")
@click.option("--rounds", default=100)
@click.option("--postgres", is_flag=True)
def inject_crashes(rounds, postgres):
    with tempfile.TemporaryDirectory() as directory, run_postgres() if postgres else nullcontext() as url:
        counts = run_kill_rounds(Path(directory), rounds, **({"database_url": create_database(url)} if url else {}))
    print(f"{rounds} kills: all {counts['POST']} acknowledged enrolments and {counts['DELETE']} erasures persisted")


@main.command("disk")
@click.argument("directory", type=click.Path(exists=True, file_okay=False))
def inject_full_disk(directory):
    if shutil.disk_usage(directory).total > MAX_DISK_BYTES:
        raise click.UsageError(
            "DIRECTORY's file system exceeds 256 MB. Try: mount -t tmpfs -o size=16m tmpfs DIRECTORY"
        )
    with tempfile.TemporaryDirectory(dir=directory) as data_dir, tempfile.TemporaryDirectory() as log_dir:
        filler = Path(data_dir) / "filler"
        filler.write_bytes(bytes(shutil.disk_usage(directory).free - FREE_BYTES))
        with run_signature_service(Path(data_dir), Path(log_dir) / "log") as (_, api):
            print(fill_disk(api, filler.unlink))
        assert_database_intact(Path(data_dir))
    print("searches continued, the database is intact, and enrolment resumed")


@main.command("fuzz")
@click.option("--rounds", default=500_000)
@click.option("--seed", default=1)
def fuzz_readers(rounds, seed):
    rejected_count = fuzzing.fuzz_readers(rounds, random.Random(seed))
    print(f"of {rounds} corrupt files, {rejected_count} were rejected with a reason and the rest were read")


if __name__ == "__main__":
    main()
