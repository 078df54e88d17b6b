import re
from pathlib import Path

from playwright.async_api import expect
from prometheus_client.parser import text_string_to_metric_families

from moorage.agent.monitor import Monitor
from moorage.api.meta import SYSTEM_NAMESPACE
from tests.support.browser import chromium_page
from tests.support.builders import pod
from tests.support.cluster import eventually
from tests.support.lively import add_quotas_racks_and_trouble, lively_sandbox
from tests.support.monitoring import QUERIES, selectors


async def token_of(cluster, namespace, account):
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
    return re.search(r'"token": ?"(.*?)"', (await cluster.client.call("POST", path, {"spec": {}})).decode())[
        1
    ]


async def a_team_opens_its_own_view(sandbox, page):
    """With a token that the API server lets list pods in one namespace."""
    cluster = sandbox.cluster
    meta = {"name": "lister", "namespace": "research"}
    rbac = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": meta}
    await cluster.create(
        rbac | {"kind": "Role", "rules": [{"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]}]},
        rbac
        | {
            "kind": "RoleBinding",
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": "lister"},
            "subjects": [{"kind": "ServiceAccount", "name": "default", "namespace": "research"}],
        },
    )
    token = await token_of(cluster, "research", "default")

    async def ask(path):
        return await sandbox.get("controller", f"/dashboard/{path}", token)

    async def granted():
        return (await ask("view"))[0] == 200

    await eventually(granted)
    await page.goto(f"{sandbox.endpoints['controller']}/dashboard/#token={token}")
    await expect(page.locator("#team")).to_contain_text("Quota24 cards")
    await page.get_by_role("button", name="research/giant-0 OverBudget").click()
    await expect(page.locator(".explanation")).to_contain_text("more than is left of the pool's budget")

    replies = [(await ask(path))[1] for path in ("view?team=vision", "explanation?pod=research/giant-0")]
    shown = "".join([*replies, await page.locator("main").text_content()])
    assert "research/pretrain-0" in shown
    assert re.findall(r"\b(?:vision|speech|serving|products|tts|upscale|finetune)\b", shown) == []
    assert (await ask("view?namespace=vision"))[0] == 403
    assert (await ask("explanation?pod=speech/finetune-0"))[0] == 404


async def exposed_labels(sandbox):
    """The label names of each metric that the controller, the gateway and the agent expose."""
    await sandbox.get("gateway", "/v2/nvcf/functions")
    text = "".join([(await sandbox.get(process, "/metrics"))[1] for process in ("controller", "gateway")])
    found = {s.name: set(s.labels) for family in text_string_to_metric_families(text) for s in family.samples}
    # A sandbox has no agent. The tests with real kubelets scrape one.
    return found | {family.name: set(family._labelnames) for family in Monitor("node", Path()).collect()}


async def test_the_address_that_up_prints_shows_every_job_live_and_the_metrics_agree(tmp_path):
    async with lively_sandbox(tmp_path) as sandbox, chromium_page() as page:
        cluster = sandbox.cluster
        address, token = re.search(r"The dashboard: (\S+#token=(\S+))", sandbox.printed).groups()
        await page.goto(address)
        for panel, text in {
            "#nodes": "under maintenance by rollout gpu-driver",
            "#waiting": "speech/finetune-0",
            "#timeline": "16 H100, lends",
            "#cloud": "$18.36/h of $40.00/h",
            "#rollouts": "waits for its maintenance window",
            "#functions": "4 of 4 instances ready",
            "#faults": "CardUnhealthy on GPU-h100-3-5",
        }.items():
            await expect(page.locator(panel)).to_contain_text(text)
        assert token not in page.url
        cards, *states = map(float, await page.locator("#summary strong").all_text_contents())
        assert cards == round(sum(states), 2) == 72
        assert (states[1], states[2], states[4]) == (3, 3, 1)
        await page.get_by_role("button", name="Lent 3").click()
        await expect(page.locator(".line .name")).to_have_text(["h100-2"])
        await expect(page.locator(".card.lent .first")).to_have_text([re.compile("sweep-")] * 3)

        await cluster.create(pod("late", namespace="speech", cards=1, mib=200000))
        await expect(page.locator("#waiting li").last).to_contain_text("CardInsufficientMemory")

        own = await token_of(cluster, SYSTEM_NAMESPACE, "moorage-dashboard")
        for given, status in (
            (own, 200),
            (await token_of(cluster, "speech", "default"), 403),
            ("guess", 401),
        ):
            assert (await sandbox.get("controller", "/dashboard/view", given))[0] == status
        assert (await sandbox.get("gateway", "/v2/nvcf/functions", token))[0] == 403

        labels = await exposed_labels(sandbox)
        for name, needed in (selector for query in QUERIES for selector in selectors(query)):
            assert needed <= labels[name], name
        assert (
            'moorage_cards{model="NVIDIA H100 80GB HBM3",state="lent"} 3.0'
            in (await sandbox.get("controller", "/metrics?cards=false"))[1]
        )

        await add_quotas_racks_and_trouble(sandbox)
        await cluster.create(pod("typo", namespace="speech", cards=9, labels={"moorage.dev/burst": "clod"}))
        for panel, text in {
            "#waiting": "there is no NodePool clod",
            "#cloud": "1 pod over budget",
            "#timeline": "speech-evalBookedChange refused",
            "#racks": "east / h100-rack-1",
            "#teams": "products",
        }.items():
            await expect(page.locator(panel)).to_contain_text(text)
        await a_team_opens_its_own_view(sandbox, page)
    logs = "".join(log.read_text() for log in (tmp_path / "logs").glob("*.log"))
    assert (token in logs, "Traceback" in logs) == (False, False)
