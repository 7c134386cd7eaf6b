"""A mixed workload of valid and invalid requests. Each scenario's responses must be identical on every run."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from PIL import Image

from rilievo import Client
from testkit.clips import compose_frame, encode_video, generate_moving_frames, make_long_video, make_portrait
from testkit.photos import encode_image, load_sample_image, make_blank_photo
from testkit.server_calls import (
    create_gallery,
    make_capture,
    make_unique_name,
    read_result_files,
    submit_job,
    wait_for_job,
)


class MixedLoad:
    """Creates two galleries through the client `api`, and runs scenarios against that server."""

    def __init__(self, api):
        self.api, self.request_count, self.retried = api, 0, []
        image = load_sample_image()
        self._photos = [encode_image(image.resize((side, side))) for side in (320, 640, 1200)]
        self._photos += [encode_image(image.rotate(10).resize((480, 480)), "WEBP")]
        self._blank_photo = make_blank_photo()
        self._static_url, self._mutable_url = (f"/v1/galleries/{create_gallery(api)}" for _ in range(2))
        for person in range(12):
            self._send("POST", f"{self._static_url}/identities/p{person}/samples", 201, content=make_capture(person))
        self._send("POST", f"{self._mutable_url}/identities/resident/samples", 201, content=make_capture(0))
        methods = [self._fetch_mesh, self._fetch_depth, self._fetch_face, self._search_gallery]
        methods += [self._enrol_and_erase, self._send_invalid_requests]
        self.scenarios = [(method, variant) for method in methods for variant in range(4)]

    def run(self, rounds, threads, seed=0, retry_on=()):
        """Run each scenario `rounds` times, shuffled. Return the set of (name, variant, hash of the responses).

        A scenario that raises one of the exception classes `retry_on` is added to `retried`, and runs once more.
        """
        order = np.random.default_rng(seed).permutation(rounds * len(self.scenarios)) % len(self.scenarios)

        def run_scenario(index):
            method, variant = self.scenarios[index]
            try:
                responses = method(variant)
            except retry_on:
                self.retried.append((method.__name__, variant))
                responses = method(variant)
            return method.__name__, variant, hashlib.sha256(b"".join(responses)).hexdigest()

        with ThreadPoolExecutor(threads) as pool:
            return set(pool.map(run_scenario, order))

    def _send(self, method, url, status=200, **request):
        response = self.api.request(method, url, **request)
        self.request_count += 1
        assert response.status_code == status, (method, url, response.text[:300])
        return response

    def _fetch_mesh(self, variant):
        queries = ("format=glb", "format=ply&texture=false&detail=false", "format=npz&frame=camera", "format=stl")
        return [self._send("POST", f"/v1/mesh?{queries[variant]}", files={"image": self._photos[variant]}).content]

    def _fetch_depth(self, variant):
        query = ("format=png", "format=npy&view=crop", "format=png&view=frontal", "format=preview")[variant]
        return [self._send("POST", f"/v1/depth?{query}", content=self._photos[variant]).content]

    def _fetch_face(self, variant):
        uncached_photo = self._photos[variant % 3] + make_unique_name("").encode()
        url = self._send("POST", "/v1/faces", 201, content=uncached_photo).headers["location"]
        routes = ("mesh?format=ply", "depth?view=crop", "normals?size=256", "view?yaw=20&size=256")
        file, record = self._send("GET", f"{url}/{routes[variant]}").content, self._send("GET", url).json()
        self._send("DELETE", url, 204)
        return [file, str(record["views"]).encode()]

    def _search_gallery(self, variant):
        probe = make_capture(variant * 5)  # the last variant is a non-mated probe
        routes = ("/v1/signatures", f"{self._static_url}/identify", f"{self._static_url}/identities/p0/verify")
        return [self._send("POST", route, files={"sequence": probe}).content for route in routes]

    def _enrol_and_erase(self, variant):
        person = f"{self._mutable_url}/identities/{make_unique_name('visitor')}"
        self._send("POST", f"{person}/samples", 201, content=make_capture(100 + variant))
        [sample] = self._send("GET", person).json()["samples"]
        self._send("DELETE", person, 204)
        return [b"%d" % sample["frames"], self._send("GET", f"{self._static_url}/identities").content]

    def _send_invalid_requests(self, variant):
        return [
            self._send("POST", "/v1/mesh", 415, content=self._photos[variant][:40]).content,
            self._send("POST", "/v1/depth", 422, content=self._blank_photo).content if variant == 0 else b"",
            self._send("GET", f"/v1/faces/{make_unique_name('')}", 404).content,
            self._send("GET", f"/v1/template?size={make_unique_name('')}", 422).content,
            self._send("GET", "/v1/models", 401, headers={"Authorization": "Bearer wrong"}).content,
        ]


class FullLoad(MixedLoad):
    """Adds the slower scenarios: groups, heads, measurements, videos, scans, streams, jobs and abandoned requests."""

    def __init__(self, api):
        super().__init__(api)
        self._key, face = api.headers["authorization"].removeprefix("Bearer "), make_portrait()
        self._group_photo = encode_image(Image.fromarray(compose_frame((face, 130), (face, 350))))
        self._frames = [encode_image(Image.fromarray(pixels)) for pixels in generate_moving_frames()]
        self._video = encode_video(generate_moving_frames())
        self._appearance_url = f"/v1/galleries/{create_gallery(api, features='appearance')}"
        self._send("POST", f"{self._appearance_url}/identities/ada/samples", 201, content=self._photos[1])
        methods = [self._fetch_group, self._fetch_measurements, self._fetch_long_result]
        self.scenarios += [(method, variant) for method in methods for variant in range(4)]
        methods = [self._track_stream, self._run_job, self._abandon_request]
        self.scenarios += [(method, variant) for method in methods for variant in range(2)]

    def _fetch_group(self, variant):
        route = ("/v1/mesh", "/v1/depth", f"{self._appearance_url}/identify", "/v1/faces")[variant]
        response = self._send("POST", f"{route}?face=all", 201 if variant == 3 else 200, content=self._group_photo)
        return [b"%d" % len(response.json()["items"]) if variant == 3 else response.content]

    def _fetch_measurements(self, variant):
        photos = [("image", photo) for photo in self._photos]
        files = (photos[1:2], photos[1:], {"video": self._video}, {"scan": self._fetch_template()})[variant]
        return [self._send("POST", "/v1/measurements", files=files).content]

    def _fetch_template(self):
        return self._send("GET", "/v1/template?format=ply").content

    def _fetch_long_result(self, variant):
        route, body = (
            ("/v1/sequences?format=glb", self._video),
            ("/v1/fits", self._fetch_template()),
            ("/v1/mesh?region=head&blendshapes=true", self._photos[1]),
            ("/v1/mesh?method=jdl", self._photos[1]),
        )[variant]
        return [self._send("POST", route, content=body).content]

    def _track_stream(self, variant):
        self.request_count += len(self._frames)
        with Client(str(self.api.base_url), self._key) as client, client.stream() as stream:
            replies = [stream.track(frame).encode().encode() for frame in self._frames]
            if variant:
                stream.send(self._frames[0])  # the stream closes while it is fitted
        return replies

    def _run_job(self, variant):
        data, kind = (make_long_video(1500), "sequence") if variant else (self._photos[0], "mesh")
        url = f"/v1/jobs/{(job_id := submit_job(self.api, data, 'input', kind=kind))}"
        wait_for_job(self.api, job_id, lambda job: job["done"])
        if variant:
            self._send("DELETE", url, 204)
        files = {} if variant else read_result_files(self.api, job_id)
        self._send("DELETE", url, 204)
        return list(files.values())

    def _abandon_request(self, variant):
        route, files = ("/v1/sequences", "/v1/faces")[variant], {"video": make_long_video(1500)}
        with pytest.raises(httpx.ReadTimeout):
            self._send("POST", route, files=files, timeout=httpx.Timeout(60, read=0.2))
        return []
