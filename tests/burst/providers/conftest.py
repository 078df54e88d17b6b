"""Each provider with its local server, behind the few hands that the contract needs."""

import dataclasses
import os
import socket

import pytest
from grpclib import Status

from moorage.api.v1alpha1.pools import Scope, Tier
from moorage.burst.clouds import load_provider
from moorage.burst.provider import Order
from moorage.burst.settings import BurstSettings
from moorage.burst.workload import Workload
from tests.support import ec2, runpod
from tests.support.burst import INSTALLATION
from tests.support.modal_server import modal_server


class Bench:
    def __init__(self, name, server, options, card, region=""):
        self.name, self.server, self.region, self._options = name, server, region, options
        self.offer, self._opened, self._orders = Scope(name, Tier.ON_DEMAND, region, "l4:1", card), [], 0
        self.provider = self.load()

    def load(self, installation=INSTALLATION, **options):
        settings = BurstSettings(providers={self.name: self._options | options})
        self._opened.append(load_provider(self.name, installation, settings))
        return self._opened[-1]

    def order(self, installation=INSTALLATION, **fields):
        self._orders += 1
        workload = Workload(**{"image": "example/image:1", "command": ("work",), "gpus": 1} | fields)
        return Order(installation.instance_name("uid", self._orders), self.offer, 0.8, workload, 30)

    async def create(self, *, offer=None, **fields):
        order = self.order(**fields)
        return await self.provider.create(dataclasses.replace(order, offer=offer or order.offer))

    async def listed(self, provider=None):
        return {i.id: i for i in (await (provider or self.provider).instances([self.region])).instances}

    async def close(self):
        for provider in self._opened:
            await provider.close()


class RunPodBench(Bench):
    def stage(self, what):
        answers = {"auth": (401, "bad key"), "shortage": (400, "no capacity"), "lost": runpod.lose_reply}
        self.server.on("POST", "/pods", answers[what])

    def received(self, folder):
        body = self.server.creates[-1]
        login = self.server.account.registries[body["registry"]]
        return (
            [*body["entrypoint"], *body["cmd"]],
            body["env"],
            (login.username, login.password),
            body["ports"],
        )


class AwsBench(Bench):
    def stage(self, what):
        answers = {"auth": lambda: ec2.refusal("AuthFailure", 401), "lost": lambda: None}
        answers["shortage"] = lambda: ec2.fleet_errors("InsufficientInstanceCapacity")
        self.server.lose_fleet_replies = int(what == "lost")
        self.server.intercept = lambda form, _: answers[what]() if form["Action"] == "CreateFleet" else None

    def received(self, folder):
        calls = {call[1]: call for call in ec2.boot(self.server.script(), folder)[0] if call[0] == "docker"}
        place = calls["run"].index("example/image:1")

        def flag(name):
            return [word.removeprefix(name) for word in calls["run"][:place] if word.startswith(name)]

        env = dict(pair.split("=", 1) for pair in flag("--env="))
        login = (calls["login"][2].removeprefix("--username="), calls["login"][-1])
        return flag("--entrypoint=") + calls["run"][place + 1 :], env, login, flag("--publish=")


class ModalBench(Bench):
    def stage(self, what):
        statuses = {"auth": Status.UNAUTHENTICATED, "shortage": Status.RESOURCE_EXHAUSTED}
        if what == "lost":
            self.server.refusals["SandboxGetTaskId"].append(Status.DATA_LOSS)
            self.server.refusals["SandboxTerminate"].append(Status.DATA_LOSS)
        else:
            self.server.refusals["SandboxCreate"].append(statuses[what])

    def received(self, folder):
        box, (base, top) = list(self.server.boxes.values())[-1], self.server.images
        assert list(top.dockerfile_commands)[-1] == "ENTRYPOINT []"
        login = self.server.secrets[base.image_registry_config.secret_id]
        pair = (login["REGISTRY_USERNAME"], login["REGISTRY_PASSWORD"])
        return list(box.definition.entrypoint_args), box.env, pair, list(box.definition.open_ports.ports)


@pytest.fixture
def environ(monkeypatch):
    """No key of the user's is seen, and any address but loopback is refused before it is looked up."""
    strays, connect, look_up = [], socket.socket.connect, socket.getaddrinfo

    def check(host):
        if host != "127.0.0.1":
            strays.append(host)
            raise OSError(f"{host} is not loopback")

    monkeypatch.setattr(socket.socket, "connect", lambda self, to: check(to[0]) or connect(self, to))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *a, **k: check(host) or look_up(host, *a, **k))
    for name in list(os.environ):
        if name.startswith(("AWS_", "MODAL_", "RUNPOD_")):
            monkeypatch.delenv(name)

    def use(values):
        for name, value in values.items():
            monkeypatch.setenv(name, value)

    yield use
    assert strays == []


@pytest.fixture
async def on_runpod(environ):
    async with runpod.checked_cloud() as server:
        environ({"RUNPOD_API_KEY": runpod.KEY})
        bench = RunPodBench(
            "runpod", server, {"url": f"{server.url}/v2", "registryIdleSeconds": 0}, "NVIDIA L4"
        )
        yield bench
        await bench.close()


@pytest.fixture
async def on_aws(environ):
    environ(ec2.ENVIRON)
    async with ec2.ec2_server() as server:
        bench = AwsBench("aws", server, server.options, "g4dn.xlarge", ec2.REGION)
        yield bench
        await bench.close()


@pytest.fixture
async def on_modal(environ):
    async with modal_server() as server:
        environ(server.environ)
        bench = ModalBench("modal", server, {}, "L4")
        yield bench
        await bench.close()


@pytest.fixture(params=["runpod", "aws", "modal"])
def bench(request):
    return request.getfixturevalue(f"on_{request.param}")
