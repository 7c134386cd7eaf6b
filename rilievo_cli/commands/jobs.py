"""`rilievo jobs`: lists and deletes batch jobs."""

from functools import partial

import click

import rilievo
from rilievo_cli.commands.gallery.options import add_client_options
from rilievo_cli.options import print_result

_add_client_options = partial(add_client_options, uses_galleries=False)


@click.group()
def command() -> None:
    """List, cancel and erase jobs.

    These commands work on the data directory, with or without a running server, or on the server at --url.

    \b
    Examples:
      rilievo jobs list
    """


@command.command("list")
@_add_client_options
def list_jobs(client: "rilievo.Client", as_json: bool) -> None:
    """List the key's jobs, newest first; for an admin key, every key's.

    \b
    Examples:
      rilievo jobs list --json
    """
    jobs = client.jobs()
    lines = [f"{job.id}  {job.kind}  {job.state}  {job.done}/{job.total}  key {job.key_id}" for job in jobs]
    print_result(as_json, jobs, "\n".join(lines) or "There are no jobs.")


@command.command("delete")
@click.argument("job_id", metavar="ID")
@_add_client_options
def delete_job(client: "rilievo.Client", job_id: str, as_json: bool) -> None:
    """Cancel an unfinished job, or erase a finished job and its result.

    \b
    Examples:
      rilievo jobs delete 9f1c2b7e4d3a4f6b8a0c5e7d1b2f3a4c
    """
    client.delete_job(job_id)
    if any(job.id == job_id for job in client.jobs()):  # unlike `job`, this finds another key's job for an admin
        text = f"Cancelled {job_id}. Repeat the command to erase the results that it has so far."
        return print_result(as_json, {"cancelled": job_id}, text)
    return print_result(as_json, {"deleted": job_id}, f"Deleted {job_id}.")
