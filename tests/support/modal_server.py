"""A local Modal, built on the SDK's own stubs. Sandboxes are records, and exec is a `cat` that then exits."""

import asyncio
import base64
import contextlib
import json
import secrets
import socket
import time
from collections import defaultdict
from dataclasses import dataclass, field

from grpclib import GRPCError, Status
from grpclib.server import Server
from modal_proto import api_grpc, api_pb2, task_command_router_grpc
from modal_proto import task_command_router_pb2 as router_pb2

Result = api_pb2.GenericResult
State = api_pb2.SandboxStatus


def _jwt():
    claims = base64.urlsafe_b64encode(json.dumps({"exp": int(time.time()) + 86400}).encode()).decode()
    return f"e30.{claims.rstrip('=')}.x"


@dataclass
class Box:
    definition: object
    tags: dict
    env: dict
    state: int = State.STATE_READY
    result: object = field(default_factory=Result)
    output: list = field(default_factory=lambda: ["hello from modal\n"])
    reason: int = 0

    def exit(self, code, reason="unspecified"):
        self.state = State.STATE_TERMINATED
        self.reason = getattr(State, f"TERMINATION_REASON_{reason.upper()}")
        self.result = Result(
            status=Result.GENERIC_STATUS_FAILURE if code else Result.GENERIC_STATUS_SUCCESS, exitcode=code
        )


class LocalModal:
    def __init__(self):
        self.url, self.boxes, self.secrets, self.images, self.calls = "", {}, {}, [], []
        self.refusals = defaultdict(list)
        """Statuses to answer with, in turn, by method."""
        self.queued_gpus, self.image_fails, self.page_size = set(), False, 100
        self.needs_python, self.volumes = False, set()
        """An older builder cannot import an image that has no Python."""
        self._execs = {}

    @property
    def environ(self):
        return {
            "MODAL_SERVER_URL": self.url,
            "MODAL_TOKEN_ID": "ak-dummy",
            "MODAL_TOKEN_SECRET": "as-dummy-secret",
            "MODAL_CONFIG_PATH": "/nonexistent/modal.toml",
            "NO_PROXY": "127.0.0.1",
        }

    @property
    def live(self):
        return {key: box for key, box in self.boxes.items() if not box.result.status}

    def service(self, base):
        def method(name):
            async def handle(_, stream):
                request, plain = await stream.recv_message(), name.removesuffix("V2")
                self.calls.append(name)
                if self.refusals[plain]:
                    raise GRPCError(self.refusals[plain].pop(0), "staged")
                if not hasattr(self, plain):
                    raise GRPCError(Status.UNIMPLEMENTED, name)
                replies = getattr(self, plain)(request)
                if hasattr(replies, "__aiter__"):
                    async for reply in replies:
                        await stream.send_message(stream._send_type(**reply))
                else:
                    await stream.send_message(stream._send_type(**await replies))

            return handle

        return type(base.__name__, (base,), {name: method(name) for name in base.__abstractmethods__})()

    def _box(self, request):
        if request.sandbox_id not in self.boxes:
            raise GRPCError(Status.NOT_FOUND, "no such sandbox")
        return self.boxes[request.sandbox_id]

    async def AuthTokenGet(self, request):
        return {"token": _jwt()}

    async def AppGetOrCreate(self, request):
        return {"app_id": "ap-1"}

    async def EnvironmentGetOrCreate(self, request):
        return {
            "environment_id": "en-1",
            "metadata": {"name": "main", "settings": {"image_builder_version": "2025.06"}},
        }

    async def SecretGetOrCreate(self, request):
        self.secrets[key := f"st-{len(self.secrets)}"] = dict(request.env_dict)
        return {"secret_id": key, "metadata": {"keys": list(request.env_dict)}}

    async def ImageGetOrCreate(self, request):
        self.images.append(request.image)
        return {"image_id": f"im-{len(self.images)}"}

    async def ImageJoinStreaming(self, request):
        lacks_python = self.needs_python and not any(image.context_mount_id for image in self.images)
        problem = "manifest unknown" if self.image_fails else "python: not found" if lacks_python else ""
        status = Result.GENERIC_STATUS_FAILURE if problem else Result.GENERIC_STATUS_SUCCESS
        yield {"result": Result(status=status, exception=problem)}

    async def MountGetOrCreate(self, request):
        return {"mount_id": "mo-python"}

    async def VolumeGetOrCreate(self, request):
        if request.deployment_name not in self.volumes:
            raise GRPCError(Status.NOT_FOUND, "no such volume")
        return {"volume_id": f"vo-{request.deployment_name}", "metadata": {"name": request.deployment_name}}

    async def SandboxCreate(self, request):
        env = {
            name: value for key in request.definition.secret_ids for name, value in self.secrets[key].items()
        }
        for source in getattr(request, "secret_sources", ()):
            env |= source.env.contents
        box = Box(request.definition, {tag.tag_name: tag.tag_value for tag in request.tags}, env)
        if request.definition.resources.gpu_config.gpu_type in self.queued_gpus:
            box.state = State.STATE_CREATED
        # The SDK tells its two kinds of sandbox apart by the length of the id.
        self.boxes[key := f"sb-{secrets.token_hex(13 if hasattr(request, 'secret_sources') else 11)}"] = box
        return {"sandbox_id": key, "metadata": {"app_id": "ap-1"}}

    async def SandboxGetTaskId(self, request):
        return (
            {} if self._box(request).state == State.STATE_CREATED else {"task_id": f"ta-{request.sandbox_id}"}
        )

    async def SandboxListPage(self, request):
        wanted, start = {tag.tag_name: tag.tag_value for tag in request.tags}, int(request.page_token or 0)
        ids = [key for key, box in self.live.items() if wanted.items() <= box.tags.items()]
        entries = [{"sandbox": {"id": key}} for key in ids[start : start + self.page_size]]
        return {
            "sandboxes": entries,
            "next_page_token": str(end) if (end := start + len(entries)) < len(ids) else "",
        }

    async def SandboxTagsGet(self, request):
        return {
            "tags": [
                {"tag_name": name, "tag_value": value} for name, value in self._box(request).tags.items()
            ]
        }

    async def SandboxGetStatus(self, request):
        box = self._box(request)
        return {"status": {"state": box.state, "termination_reason": box.reason}}

    async def SandboxWait(self, request):
        return {"result": self._box(request).result}

    async def SandboxTerminate(self, request):
        box = self._box(request)
        box.result = box.result if box.result.status else Result(status=Result.GENERIC_STATUS_TERMINATED)
        return {}

    async def SandboxCreateConnectToken(self, request):
        return {"url": f"{self.url}/{request.sandbox_id}/{request.port}", "token": "connect-token"}

    async def SandboxGetTunnels(self, request):
        ports = self._box(request).definition.open_ports.ports
        return {"tunnels": [{"host": "tunnel.invalid", "port": 443, "container_port": p.port} for p in ports]}

    async def SandboxGetLogs(self, request):
        box, sent = self._box(request), 0
        while True:
            if request.file_descriptor == api_pb2.FILE_DESCRIPTOR_STDOUT and box.output[sent:]:
                yield {"items": [{"data": line} for line in box.output[sent:]]}
                sent = len(box.output)
            if box.result.status:
                yield {"eof": True}
                return
            await asyncio.sleep(0.05)

    async def TaskGetCommandRouterAccess(self, request):
        return {"url": self.url, "jwt": _jwt()}

    SandboxGetCommandRouterAccess = TaskGetCommandRouterAccess

    async def TaskExecStart(self, request):
        self._execs[request.exec_id] = (list(request.command_args), asyncio.Queue(), asyncio.Event())
        return {}

    async def TaskExecStdinWrite(self, request):
        for piece in [request.data] * bool(request.data) + [b""] * request.eof:
            self._execs[request.exec_id][1].put_nowait(piece)
        return {}

    async def TaskExecStdioRead(self, request):
        command, typed, done = self._execs[request.exec_id]
        if request.file_descriptor == router_pb2.TASK_EXEC_STDIO_FILE_DESCRIPTOR_STDERR:
            yield {"data": json.dumps(command).encode()}
            return
        while data := await typed.get():
            yield {"data": data}
        done.set()

    async def TaskExecWait(self, request):
        command, _, done = self._execs[request.exec_id]
        await done.wait()
        return {"code": int(command[-1]) if command[-1].isdecimal() else 0}


@contextlib.asynccontextmanager
async def modal_server():
    modal, listener = LocalModal(), socket.create_server(("127.0.0.1", 0))
    modal.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    server = Server(
        [
            modal.service(api_grpc.ModalClientBase),
            modal.service(task_command_router_grpc.TaskCommandRouterBase),
        ]
    )
    await server.start(sock=listener)
    try:
        yield modal
    finally:
        server.close()
