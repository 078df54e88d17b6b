"""moto's EC2 server on loopback, behind a proxy that stages what moto cannot: refusals and console output."""

import base64
import contextlib
import gzip
import json
import logging
import os
import shutil
import subprocess
from urllib.parse import parse_qsl

import aiohttp
from aiohttp import web

ENVIRON = {
    "AWS_ACCESS_KEY_ID": "dummy-id",
    "AWS_SECRET_ACCESS_KEY": "dummy-aws-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "NO_PROXY": "127.0.0.1",
}
REGION = "us-east-1"


def refusal(code, status=400):
    body = (
        f"<Response><Errors><Error><Code>{code}</Code><Message>staged</Message></Error></Errors></Response>"
    )
    return web.Response(status=status, text=body, content_type="text/xml")


def fleet_errors(*codes):
    """A CreateFleet that succeeds as a call, and makes nothing."""
    items = "".join(
        f"<item><errorCode>{c}</errorCode><errorMessage>staged</errorMessage></item>" for c in codes
    )
    body = (
        f"<CreateFleetResponse><fleetId>fleet-1</fleetId><errorSet>{items}</errorSet></CreateFleetResponse>"
    )
    return web.Response(text=body, content_type="text/xml")


class Ec2:
    def __init__(self, upstream, session):
        self._upstream, self._session = upstream, session
        self.url, self.calls = "", []
        self.consoles, self.copies = {}, {}
        """By machine: the console as `Latest` gives it, and the copy that EC2 posts some time later."""
        self.prices, self.spot_prices = None, {}
        """By instance type. With None, the account may not call the Pricing API."""
        self.intercept = lambda form, request: None
        self.lose_fleet_replies = 0

    @property
    def options(self):
        return {"endpointUrl": self.url, "imageName": "amzn2-ami-*", "livePrices": False}

    def called(self, action):
        return [form for form in self.calls if form["Action"] == action]

    def script(self):
        sent = self.called("CreateLaunchTemplate")[-1]["LaunchTemplateData.UserData"]
        return gzip.decompress(base64.b64decode(sent)).decode()

    def machines(self, region=REGION):
        from moto.ec2.models import ec2_backends

        return ec2_backends["123456789012"][region].all_instances()

    def power_off(self, reason="Client.InstanceInitiatedShutdown: Instance initiated shutdown"):
        """The first machine."""
        machine = self.machines()[0]
        machine.terminate()
        machine.state_reason.message = reason
        return machine

    async def handle(self, request):
        body = await request.read()
        if request.headers.get("X-Amz-Target", "").endswith(".GetProducts"):
            return self._products()
        self.calls.append(form := dict(parse_qsl(body.decode())))
        if (staged := self.intercept(form, request)) is not None:
            return staged
        if form["Action"] == "GetConsoleOutput":
            return self._console(form)
        if form["Action"] == "DescribeSpotPriceHistory":
            return self._spot_history()
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type")}
        async with self._session.post(self._upstream, data=body, headers=headers) as reply:
            response = web.Response(status=reply.status, body=await reply.read(), content_type="text/xml")
        if form["Action"] == "CreateFleet" and self.lose_fleet_replies:
            self.lose_fleet_replies -= 1
            request.transport.abort()
        return response

    def _console(self, form):
        if form.get("Latest") == "true":
            text = self.consoles.get(form["InstanceId"], "moorage-start\r\n")
        else:
            text = self.copies.get(form["InstanceId"], "")
        output = f"<output>{base64.b64encode(text.encode()).decode()}</output>"
        return web.Response(text=f"<GetConsoleOutputResponse>{output}</GetConsoleOutputResponse>")

    def _spot_history(self):
        items = "".join(
            f"<item><instanceType>{name}</instanceType><spotPrice>{usd}</spotPrice></item>"
            for name, by_zone in self.spot_prices.items()
            for usd in by_zone
        )
        return web.Response(text=f"<Response><spotPriceHistorySet>{items}</spotPriceHistorySet></Response>")

    def _products(self):
        if self.prices is None:
            return web.json_response({"__type": "AccessDeniedException", "Message": "staged"}, status=400)

        def product(name, usd):
            rate = {"unit": "Hrs", "pricePerUnit": {"USD": f"{usd:.10f}"}}
            terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": rate}}}}
            return json.dumps({"product": {"attributes": {"instanceType": name}}, "terms": terms})

        return web.json_response({"PriceList": [product(*pair) for pair in self.prices.items()]})


@contextlib.asynccontextmanager
async def ec2_server():
    from moto.ec2.models import ec2_backends
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    try:
        async with aiohttp.ClientSession() as session:
            ec2 = Ec2(f"http://127.0.0.1:{moto.get_host_and_port()[1]}/", session)
            runner = web.ServerRunner(web.Server(ec2.handle, access_log=None), shutdown_timeout=0.01)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            ec2.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            try:
                yield ec2
            finally:
                await runner.cleanup()
    finally:
        moto.stop()
        ec2_backends.reset()


def boot(script, folder, *, pull_fails=False, exit_code=0):
    """Run user data with stand-ins as the only programs on the path. Returns each call, and the console."""
    (folder / "bin").mkdir()
    bodies = {
        "docker": f"case $1 in pull) exit {int(pull_fails)};; wait) echo {exit_code};; "
        'logs) echo "moorage-exit 9";; '
        'login) printf "%s\\0" "$(</dev/stdin)" >> "$CALLS";; esac',
        "tee": 'printf "%s\\n" "$(</dev/stdin)" >> "$CALLS.console"',
        # It ends the loop that follows a server's logs for ever.
        "sleep": '[ "$1" != 2 ] || kill $PPID',
    }
    bash = shutil.which("bash")
    for name in ("docker", "tee", "sleep", "shutdown", "systemctl"):
        program = folder / "bin" / name
        program.write_text(
            f'#!{bash}\nprintf "%s\\0" "<call>" {name} "$@" >> "$CALLS"\n{bodies.get(name, "")}\n'
        )
        program.chmod(0o755)
    env = {"PATH": str(folder / "bin"), "CALLS": str(folder / "calls")}
    subprocess.run(
        [bash, "--norc", "-c", script],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=True,
        timeout=20,
    )
    calls = (folder / "calls").read_bytes().decode().split("<call>\0")[1:]
    return [call.split("\0")[:-1] for call in calls], (folder / "calls.console").read_text()
