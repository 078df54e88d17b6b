"""A small DRA driver for a real kubelet, written from Kubernetes' protocol. It stands in for NVIDIA's.

It runs in the test's event loop. A container gets the names of a claim's devices as DEVICE_0 and so on.
"""

import contextlib
import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc
from grpclib.const import Cardinality, Handler
from grpclib.server import Server

from tests.support import dra
from tests.support.cluster import eventually
from tests.support.dra_inventory import results_of

NAME = "gpu.nvidia.com"
_CDI_KIND = "example.com/gpu"
# The path of a socket is short, so one socket serves both registration and the driver's own calls.
_SOCKET = f"/var/lib/kubelet/plugins_registry/{NAME}-reg.sock"
_REGISTRATION = "/pluginregistration.Registration"
_PLUGIN = "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"


@cache
def _messages():
    source = Path(__file__).with_suffix(".proto")
    with TemporaryDirectory() as folder:
        compiled = Path(folder, "descriptors")
        assert not protoc.main(["protoc", f"-I{source.parent}", f"-o{compiled}", source.name])
        files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    classes = message_factory.GetMessages(files, descriptor_pool.DescriptorPool())
    return {name.rpartition(".")[2]: message for name, message in classes.items()}


class Driver:
    """`prepared` has the names of the devices of each claim that is prepared now, by the claim's UID."""

    def __init__(self, lab, node):
        self.lab, self.node = lab, node
        self.prepared = {}
        self.registered = False

    def __mapping__(self):
        methods = {
            f"{_REGISTRATION}/GetInfo": (self._info, "Empty", "PluginInfo"),
            f"{_REGISTRATION}/NotifyRegistrationStatus": (self._notified, "RegistrationStatus", "Empty"),
            f"{_PLUGIN}/NodePrepareResources": (self._prepare, "Claims", "Prepared"),
            f"{_PLUGIN}/NodeUnprepareResources": (self._unprepare, "Claims", "Unprepared"),
        }
        return {path: _handler(*method) for path, method in methods.items()}

    async def _info(self, _):
        return {
            "type": "DRAPlugin",
            "name": NAME,
            "endpoint": _SOCKET,
            "supported_versions": ["v1.DRAPlugin"],
        }

    async def _notified(self, status):
        assert status.plugin_registered, status.error
        self.registered = True
        return {}

    async def _prepare(self, request):
        return {"claims": {claim.uid: await self._prepare_claim(claim) for claim in request.claims}}

    async def _prepare_claim(self, claim):
        stored = await self.lab.get(dra.claim(claim.name, namespace=claim.namespace))
        if stored is None or stored["metadata"]["uid"] != claim.uid:
            return {"error": "the claim is gone"}
        results = [result for result in results_of(stored) if result["driver"] == NAME]
        names = [result["device"] for result in results]
        taken = {name for uid, held in self.prepared.items() if uid != claim.uid for name in held}
        if taken & set(names) or any(result["pool"] != self.node.name for result in results):
            return {"error": f"{names} are in use, or not on this node"}
        self.prepared[claim.uid] = names

        edits = [
            {"name": f"{claim.uid}-{name}", "containerEdits": {"env": [f"DEVICE_{index}={name}"]}}
            for index, name in enumerate(names)
        ]
        draft = self._cdi_file(claim).with_suffix(".draft")
        draft.write_text(json.dumps({"cdiVersion": "0.6.0", "kind": _CDI_KIND, "devices": edits}))
        draft.replace(self._cdi_file(claim))
        devices = [
            {
                "request_names": [result["request"]],
                "pool_name": result["pool"],
                "device_name": result["device"],
                "cdi_device_ids": [f"{_CDI_KIND}={claim.uid}-{result['device']}"],
            }
            for result in results
        ]
        return {"devices": devices}

    async def _unprepare(self, request):
        for claim in request.claims:
            self._cdi_file(claim).unlink(missing_ok=True)
            self.prepared.pop(claim.uid, None)
        return {"claims": {claim.uid: {} for claim in request.claims}}

    def _cdi_file(self, claim):
        return self.node.root / "run/cdi" / f"{claim.uid}.json"


def gpu(index, product):
    """A whole card, as NVIDIA's driver publishes it. Nothing is behind it."""
    attributes = {"type": "gpu", "uuid": f"GPU-{index}", "productName": product}
    return dra.device(f"gpu-{index}", attributes, {"memory": "80Gi"})


def _handler(method, request_name, reply_name):
    reply = _messages()[reply_name]

    async def serve(stream):
        fields = await method(await stream.recv_message())
        await stream.send_message(reply(**fields))

    return Handler(serve, Cardinality.UNARY_UNARY, _messages()[request_name], reply)


@contextlib.asynccontextmanager
async def running_driver(lab, node, devices):
    """The driver, registered with the kubelet of a node that has CDI on, and with its devices published."""
    driver = Driver(lab, node)
    socket = node.root / _SOCKET.lstrip("/")
    socket.parent.mkdir(parents=True, exist_ok=True)
    (node.root / "run/cdi").mkdir(exist_ok=True)
    server = Server([driver])
    await server.start(path=str(socket))
    with contextlib.closing(server):
        await eventually(lambda: driver.registered)
        # Not before: a kubelet deletes the slices of drivers that it does not know.
        await lab.create(dra.resource_slice(node.name, NAME, devices, nodeName=node.name))
        yield driver
