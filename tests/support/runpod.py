"""The simulated RunPod, with its traffic checked against RunPod's schema, and with scripted faults."""

import contextlib
import functools
import json
import re

import jsonschema
import yaml
from aiohttp import web

from moorage.sandbox.cloud import SimulatedCloud, problem
from moorage.sandbox.processes import free_port
from tests.support.data import data_file

KEY = "rpa_dummy0key0for0tests"


@functools.cache
def _schema():
    """RunPod's schema, plus the few fields that RunPod added after it was published."""
    document = yaml.load(
        data_file("openapi/runpod-v2.yaml").read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    )
    schemas, words = document["components"]["schemas"], {"type": "array", "items": {"type": "string"}}
    schemas["ContainerConfig"]["properties"] |= {"entrypoint": words, "cmd": words}
    schemas["GpuConfig"]["properties"] |= {
        name: {"type": "integer"} for name in ("minRamPerGpu", "minVcpuCountPerGpu")
    }
    schemas["GpuConfig"]["properties"]["minCudaVersion"] = {"type": "string"}
    document["paths"]["/v2/pods"]["get"].setdefault("parameters", []).extend(
        [
            {"name": "limit", "in": "query", "schema": {"type": "integer", "maximum": 1000}},
            {"name": "cursor", "in": "query", "schema": {"type": "string"}},
        ]
    )
    return document


def _resolved(node):
    return functools.reduce(dict.get, node["$ref"].split("/")[1:], _schema()) if "$ref" in node else node


def _errors(value, schema):
    validator = jsonschema.Draft202012Validator(schema | {"components": _schema()["components"]})
    return [error.message for error in validator.iter_errors(value)]


def violations(method, path, query, body, status=None, content_type="", reply=b""):
    routes = (
        item
        for route, item in _schema()["paths"].items()
        if re.fullmatch(re.sub("{.*?}", "[^/]+", route), path)
    )
    operation = next(routes, {}).get(method.lower())
    if operation is None:
        return ["no such route"]
    found, declared = [], {p["name"]: p["schema"] for p in map(_resolved, operation.get("parameters", ()))}
    for name, text in query.items():
        kind = declared.get(name, {}).get("type")
        value = text.split(",") if kind == "array" else int(text) if kind == "integer" else text
        found += _errors(value, declared[name]) if name in declared else [f"unknown parameter {name}"]
    if "requestBody" in operation:
        found += _errors(json.loads(body), operation["requestBody"]["content"]["application/json"]["schema"])
    if status:
        content = _resolved(operation["responses"].get(str(status)) or operation["responses"]["default"]).get(
            "content"
        )
        if content and content_type not in content:
            found.append(f"a {status} must be one of {list(content)}")
        elif content and reply:
            found += _errors(json.loads(reply), content[content_type]["schema"])
    return found


class CheckedCloud(SimulatedCloud):
    def __init__(self, check_every=1):
        super().__init__(KEY)
        self.start_seconds, self.broken, self.creates = 0, [], []
        self._scripts, self._check_every = [], check_every
        self.app.middlewares.insert(0, self._watch)
        _schema()

    def on(self, method, path, answer, *, times=1, saying=""):
        """Answer matching calls with `await answer(request, handler)`, or with a (status, detail) pair."""
        self._scripts.append([method, path, saying, answer, times])

    @contextlib.asynccontextmanager
    async def refusing_connections(self):
        (site,) = self.runner.sites
        await site.stop()
        yield
        await web.TCPSite(self.runner, "127.0.0.1", int(self.url.rpartition(":")[2])).start()

    def heal(self):
        self._scripts.clear()

    def named(self, image):
        """Every rental there has been of an image."""
        return [rental for rental in self.account.rentals.values() if rental.body["image"] == image]

    def asked(self, image):
        return [body for body in self.creates if body["image"] == image]

    @web.middleware
    async def _watch(self, request, handler):
        body, response = await request.read(), None
        if (request.method, request.path) == ("POST", "/v2/pods"):
            self.creates.append(json.loads(body))
        for script in self._scripts:
            method, path, saying, answer, times = script
            if (
                times
                and method == request.method
                and re.fullmatch(f"/v2{path}", request.path)
                and saying in body.decode()
            ):
                script[-1] -= 1
                response = problem(*answer) if isinstance(answer, tuple) else await answer(request, handler)
                reply = ()
                break
        if response is None:
            response = await handler(request)
            reply = (response.status, response.content_type, getattr(response, "body", b""))
        listing = (request.method, request.path) == ("GET", "/v2/pods")
        if request.path.startswith("/v2/") and not (listing and len(self.calls) % self._check_every):
            wrong = violations(request.method, request.path, request.query, body, *reply)
            self.broken += [f"{request.method} {request.path}: {text}" for text in wrong]
        return response


async def lose_reply(request, handler):
    response = await handler(request)
    request.transport.abort()
    return response


def after_doing_it(response):
    async def answer(request, handler):
        await handler(request)
        return response()

    return answer


def instead(response):
    async def answer(request, handler):
        return response()

    return answer


@contextlib.asynccontextmanager
async def checked_cloud(**options):
    cloud = CheckedCloud(**options)
    async with cloud.serving(free_port()) as cloud.runner:
        yield cloud
    assert cloud.broken == []
