"""Usage: python -m tests.install.serve_requests PORT. Runs a server and sends it the files in the working directory.

It does not import Rilievo, so the server inherits no variable that Rilievo sets.
"""

import sys
from pathlib import Path

from testkit.server import Server, build_environment, run_serve_command, wait_until


def send_requests(api):
    api.get("/docs").raise_for_status()
    for route, filename in [("faces", "photo.jpg"), ("sequences", "clip.mp4"), ("fits", "scan.ply")]:
        api.post(f"/v1/{route}", content=Path(filename).read_bytes()).raise_for_status()
    api.put("/v1/galleries/staff").raise_for_status()
    api.post("/v1/galleries/staff/identities/ada/samples", content=Path("photo.jpg").read_bytes()).raise_for_status()
    job = api.post("/v1/jobs?kind=sequence", files={"input": Path("clip.mp4").read_bytes()}).raise_for_status().json()
    wait_until(lambda: api.get(f"/v1/jobs/{job['id']}").json()["expires_at"], "the job to end")


if __name__ == "__main__":
    with (
        run_serve_command("server.log", build_environment(api_key="key"), port=sys.argv[1]) as (_, url),
        Server(url, "key").create_client() as client,
    ):
        send_requests(client)
