"""Times every route, client method and command, at the normal size and at ten times that, as Markdown tables.

python -m benchmarks.overall_speed [calls] [commands] [--peer URL] [--scale 1|10] [--only PATTERN] [--inputs DIRECTORY]

It needs ../shared, and starts its own server on loopback. The peer is any server that returns a mesh for a photo in the
field `image` of `POST /v1/mesh`. Without --only, the script fails if a route, a client method or a command has no row.
"""

import re
import subprocess
import tempfile
import time
import warnings
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import click
import httpx
import numpy as np

from benchmarks.harness import report_failures, time_call
from benchmarks.overall_inputs import Inputs
from rilievo import Client, FitWarning
from rilievo.client.steps import Operation
from rilievo_cli.main import main as root_command
from testkit.captures import generate_npz
from testkit.server import RILIEVO, build_environment, run_server
from testkit.server_calls import create_key, make_unique_name
from testkit.weights import install_embedding_weights

ROW_BUDGET_S, MAX_REPEATS = 0.3, 25
PASSPHRASE = "a long passphrase"


class TimedTransport(httpx.HTTPTransport):
    """Records each request's method, path and milliseconds from its first byte to the response's last byte."""

    def __init__(self):
        super().__init__()
        self.records = []

    def handle_request(self, request):
        start = time.perf_counter()
        response = super().handle_request(request)
        response.read()
        self.records.append((request.method, request.url.path, 1000 * (time.perf_counter() - start)))
        return response


def bind_args(*args, **kwargs):
    return args, kwargs


def build_argument_factories(client, inputs):
    """Return, by row label, a function that prepares the call's arguments outside the timed section.

    A label starts with the client method, or with the HTTP method of a route that has no client method.
    """
    photo, capture, output_path = inputs.photo.read_bytes(), inputs.capture.read_bytes(), inputs.directory / "output"
    face, pack = client.fit(photo), client.model_file("face-1").data
    shape_gallery, appearance_gallery = (
        client.create_gallery(make_unique_name(features), features=features).name
        for features in ("shape", "appearance")
    )
    for name in (shape_gallery, appearance_gallery):
        client.enrol(name, "ada", image=photo)
    gallery, backup = (
        client.create_gallery(make_unique_name("meshes"), features="shape").name,
        output_path.with_name("backup"),
    )
    for person in range(inputs.gallery_size):
        client.enrol(gallery, f"p{person}", sequence=generate_npz(person))
    signature = client.signatures(capture, gallery=gallery)
    client.export_gallery(gallery, backup, passphrase=PASSPHRASE)
    get_job = cache(lambda: client.wait(client.submit_job("mesh", inputs.photos)))
    import_backup = partial(client.import_gallery, passphrase=PASSPHRASE)

    def enrol_visitor(role):
        name = make_unique_name("visitor")
        return name, client.enrol(gallery, name, role=role, signature=signature).id

    factories = {
        "mesh_file": lambda: bind_args(photo),
        "mesh_file, fast PLY": lambda: bind_args(photo, "ply", texture=False, detail=False),
        "mesh_file, three photos": lambda: bind_args(inputs.views),
        "mesh_file, a head": lambda: bind_args(photo, region="head"),
        "mesh_file, a head with blendshapes": lambda: bind_args(photo, region="head", blendshapes=True),
        "mesh_file, a selfie video": lambda: bind_args(video=inputs.selfie),
        "mesh_file, a group": lambda: bind_args(inputs.group, face="all"),
        "mesh": lambda: bind_args(photo),
        "depth_file": lambda: bind_args(photo),
        "depth": lambda: bind_args(photo),
        "depth, a group": lambda: bind_args(inputs.group, face="all"),
        "POST, normals": lambda: bind_args("/v1/normals", files={"image": photo}),
        "fit": lambda: bind_args(photo + make_unique_name("").encode()),
        "fit, cached": lambda: bind_args(photo),
        "fit, a group": lambda: bind_args(inputs.group.read_bytes() + make_unique_name("").encode(), face="all"),
        "face": lambda: bind_args(face.id),
        "mesh_file, of a face": lambda: bind_args(face),
        "depth_file, of a face": lambda: bind_args(face),
        "normals": lambda: bind_args(face),
        "view": lambda: bind_args(face, yaw=30),
        "view, a head": lambda: bind_args(face, yaw=30, region="head"),
        "measurements": lambda: bind_args(photo),
        "measurements, a scan": lambda: bind_args(scan=inputs.scan),
        "measurements, of a face": lambda: bind_args(face),
        "measurements_file": lambda: bind_args(photo),
        "delete_face": lambda: bind_args(client.fit(photo + make_unique_name("").encode(), detail=False)),
        "preview": lambda: bind_args(photo),
        "template": bind_args,
        "sequence": lambda: bind_args(inputs.video),
        "sequence_file": lambda: bind_args(inputs.video),
        "fit_scan": lambda: bind_args(inputs.scan),
        "fit_scan_file": lambda: bind_args(inputs.scan),
        "signatures": lambda: bind_args(capture),
        "identify": lambda: bind_args(gallery, sequence=capture),
        "identify, a signature": lambda: bind_args(gallery, signature=signature),
        "identify, a photo by shape": lambda: bind_args(shape_gallery, image=photo),
        "identify, a photo by appearance": lambda: bind_args(appearance_gallery, image=photo),
        "identify, a video by appearance": lambda: bind_args(appearance_gallery, video=inputs.selfie),
        "identify, a group by appearance": lambda: bind_args(appearance_gallery, image=inputs.group, face="all"),
        "enrol, a photo by appearance": lambda: bind_args(
            appearance_gallery, "ada", image=photo + make_unique_name("").encode()
        ),
        "verify": lambda: bind_args(gallery, "p0", sequence=capture),
        "gallery": lambda: bind_args(gallery),
        "galleries": bind_args,
        "export_gallery": lambda: bind_args(gallery, output_path, passphrase=PASSPHRASE),
        "import_gallery": lambda: bind_args(make_unique_name("copy"), backup, passphrase=PASSPHRASE),
        "delete_gallery": lambda: bind_args(import_backup(make_unique_name("copy"), backup).name),
        "create_gallery": lambda: bind_args(make_unique_name("new")),
    }
    for role, suffix in (("identities", ""), ("background", ", background")):
        path = f"/v1/galleries/{gallery}/{role}/{{}}/samples/{{}}"
        factories |= {
            f"enrol{suffix}": lambda role=role: bind_args(gallery, make_unique_name("p"), role=role, sequence=capture),
            f"people{suffix}": lambda role=role: bind_args(gallery, role=role),
            f"person{suffix}": lambda role=role: bind_args(gallery, enrol_visitor(role)[0], role=role),
            f"erase{suffix}": lambda role=role: bind_args(gallery, enrol_visitor(role)[0], role=role),
            f"DELETE{suffix}": lambda role=role, path=path: bind_args(path.format(*enrol_visitor(role))),
        }
    return factories | {
        "erase_sample": lambda: bind_args(gallery, enrol_visitor("identities")[1]),
        "models": bind_args,
        "model_file": lambda: bind_args("face-1"),
        "upload_model": lambda: bind_args("custom", pack),
        "delete_model": lambda: bind_args(client.upload_model("custom", pack).name),
        "readiness": bind_args,
        "metrics": bind_args,
        "GET": lambda: bind_args("/healthz"),
        "jobs": bind_args,
        "job": lambda: bind_args(get_job()),
        "save_job_result": lambda: bind_args(get_job(), output_path),
        "delete_job": lambda: bind_args(client.wait(client.submit_job("mesh", inputs.photos))),
        "wait": lambda: bind_args(client.submit_job("mesh", inputs.photos)),
        "submit_job": lambda: bind_args("mesh", inputs.photos),  # last, because its jobs keep running
    }


def measure_row(function, make_arguments, transport):
    """Return the last request's (method, path), and the median HTTP and total ms, without the first (warm-up) call."""
    times_ms, deadline = [], time.perf_counter() + ROW_BUDGET_S
    while len(times_ms) < 2 or (len(times_ms) < MAX_REPEATS and time.perf_counter() < deadline):
        args, kwargs = make_arguments()
        transport.records.clear()
        _, seconds = time_call(function, *args, **kwargs)
        times_ms.append((sum(ms for *_, ms in transport.records), 1000 * seconds))
    medians_ms = np.median(times_ms[1:], axis=0)
    return transport.records[-1][:2], [f"{ms:.1f}" if ms < 10 else f"{ms:,.0f}" for ms in medians_ms]


def send_request(api, method, path, **request):
    api.request(method, path, **request).raise_for_status()


def print_header(labels, measures, all_inputs):
    columns = [name + f", {inputs.scale}x" * (inputs.scale > 1) for inputs in all_inputs for name in measures]
    print(f"| {' | '.join(labels + columns)} |\n|{'---|' * len(labels)}{'--:|' * len(columns)}")


def time_client_methods(directory, all_inputs, pattern, peer_url):
    """Print the table of client methods, and return the routes and methods that have no row."""
    rows, transport = defaultdict(list), TimedTransport()
    for inputs in all_inputs:
        with run_server(directory / f"server-{inputs.scale}") as server:
            headers = {"Authorization": f"Bearer {server.key}"}
            client = Client(server.url, server.key, transport=transport)
            api = httpx.Client(base_url=server.url, headers=headers, transport=transport)
            paths = api.get("/openapi.json").json()["paths"]
            if peer_url:
                peer, files = httpx.Client(base_url=peer_url, transport=transport), {"image": inputs.photo.read_bytes()}
                post_photo = partial(send_request, peer, "POST", "/v1/mesh", files=files)
                rows["*the peer*", "POST /v1/mesh"] += [measure_row(post_photo, bind_args, transport)[1][0], ""]
            for label, make_arguments in build_argument_factories(client, inputs).items():
                if not re.search(pattern, label):
                    continue
                is_raw_http = (name := label.partition(",")[0]).isupper()
                function = partial(send_request, api, name) if is_raw_http else getattr(client, name)
                (method, path), (http_ms, total_ms) = measure_row(function, make_arguments, transport)
                route = next(route for route in paths if re.fullmatch(re.sub(r"{\w+}", "[^/]+", route), path))
                rows["" if is_raw_http else label, f"{method} {route}"] += [http_ms, "" if is_raw_http else total_ms]
    print_header(["Client method", "Route"], ["HTTP", "Client"], all_inputs)
    for (label, route), cells in rows.items():
        print(f"| {label} | `{route.replace('/v1/galleries/{gallery}/', '…/')}` | {' | '.join(cells)} |")
    routes = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    methods = {name for base in Client.__mro__ for name, value in vars(base).items() if isinstance(value, Operation)}
    return (routes - {route for _, route in rows}) | (methods - {label.partition(",")[0] for label, _ in rows})


def iter_commands(inputs, output, server, job_id):
    """Yield each row's label, which starts with the command, and its arguments. Later rows use earlier rows' output."""
    passphrase = "--passphrase", PASSPHRASE
    training_flags = ("--relight", "--method", "jdl", "--atoms", "64")
    yield "--help", []
    yield "mesh", [inputs.photo, "-o", output / "face.glb"]
    yield "mesh, a directory", [inputs.photos, "-o", output / "faces"]
    yield "mesh, three photos", [inputs.views, "--together", "-o", output / "views.glb"]
    yield "mesh, a head", [inputs.photo, "--region", "head", "--blendshapes", "-o", output / "head.glb"]
    yield "mesh, a selfie video", [inputs.selfie, "-o", output / "selfie.glb"]
    yield "mesh, a group", [inputs.group, "--face", "all", "-o", output / "group.glb"]
    yield "measure", [inputs.photo]
    yield "depth", [inputs.photo, "-o", output / "depth.png"]
    yield "sequence", [inputs.video, "-o", output / "motion.npz"]
    yield "fit", [inputs.scan, "-o", output / "fitted.npz"]
    yield "gallery create", ["staff", "--features", "shape"]
    yield "gallery enrol", ["staff", inputs.people]
    yield "gallery list", ["staff"]
    yield "gallery identify", ["staff", inputs.capture]
    yield "gallery verify", ["staff", "p0", inputs.capture]
    yield "gallery export", ["staff", "-o", output / "staff.backup", *passphrase]
    yield "gallery import", ["copy", output / "staff.backup", *passphrase]
    yield "gallery erase", ["staff", "p1"]
    yield "gallery create, by appearance", ["door", "--features", "appearance"]
    yield "gallery identify, a photo", ["door", inputs.photo]
    yield "train selection", [inputs.people, "-o", output / "selection.json"]
    yield "evaluate identity", [inputs.people, "--srr", "50", "--matcher", "plda", "--plot", output / "det.png"]
    yield "train dictionaries", [output / "faces", "-o", output / "custom.pack", *training_flags]
    yield "evaluate depth", [output / "faces", "--relight", "--model", output / "custom.pack"]
    yield "keys create", []
    yield "keys list", []
    yield "keys revoke", [create_key(server)["id"]]
    yield "jobs list", []
    yield "jobs delete", [job_id]
    yield "secrets", []
    yield "weights", []


def time_commands(directory, all_inputs, pattern):
    """Print the table of commands, and return the commands that have no row."""
    rows = defaultdict(list)
    for inputs in all_inputs:
        output_directory, start = directory / f"commands-{inputs.scale}", time.perf_counter()
        with run_server(output_directory) as server:
            rows["serve, until ready"].append(time.perf_counter() - start)
            with Client(server.url, server.key) as client:
                job = client.wait(client.submit_job("mesh", inputs.photos))
        env = build_environment(data_dir=server.data_dir, secrets_dir=server.data_dir)
        for label, arguments in iter_commands(inputs, output_directory, server, job.id):
            if not re.search(pattern, label):
                continue
            command = [RILIEVO, *label.partition(",")[0].split(), *arguments]
            result, seconds = time_call(subprocess.run, command, env=env, capture_output=True, text=True)
            assert result.returncode == 0, (label, result.stderr[-1000:])
            rows[label].append(seconds)
    print_header(["Command"], ["Seconds"], all_inputs)
    for label, times_s in rows.items():
        print(f"| {label} |", *(f"{seconds:.1f} |" for seconds in times_s))
    return set(iter_command_names(root_command)) - {label.partition(",")[0] for label in rows}


def iter_command_names(group, prefix=""):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        yield from iter_command_names(command, f"{name} ") if isinstance(command, click.Group) else [prefix + name]


@click.command(help=__doc__)
@click.argument("tables", nargs=-1, type=click.Choice(["calls", "commands"]))
@click.option("--peer", "peer_url", metavar="URL")
@click.option("--scale", "scales", type=click.Choice([1, 10]), multiple=True, default=(1, 10))
@click.option("--only", "pattern", default="", help="Time only the rows whose label matches this regular expression.")
@click.option("--inputs", "input_directory", type=Path, help="Keep the input files here, for later runs.")
def main(tables, peer_url, scales, pattern, input_directory):
    warnings.simplefilter("ignore", FitWarning)
    install_embedding_weights()
    sections = {"calls": partial(time_client_methods, peer_url=peer_url), "commands": time_commands}
    with tempfile.TemporaryDirectory() as name:
        all_inputs = [Inputs(input_directory or Path(name), scale) for scale in scales]
        missing = [row for table in tables or sections for row in sections[table](Path(name), all_inputs, pattern)]
    report_failures(f"{row} has no row" for row in missing if not pattern)


if __name__ == "__main__":
    main()
