"""History against a real API server, kube-controller-manager and PostgreSQL."""

import asyncio
import json
import sys

import pytest

from moorage import install
from moorage.api.k8s.pods import PODS
from moorage.api.v1alpha1.creators import POLICY, creator_key
from moorage.errors import InputError
from moorage.history.decisions.questions import PodQuestion, WorkloadQuestion, Workloads
from moorage.history.settings import URL_VARIABLE
from moorage.history.store.answers import answer
from moorage.history.store.database import Database, DatabaseError
from moorage.kube.client import APPLY, Client
from moorage.kube.errors import ForbiddenError
from moorage.kube.queries import ask
from moorage.runtime.manifest_builders import RBAC, user_of
from moorage.runtime.manifest_builders import manifest as manifest_of
from moorage.runtime.settings import Settings
from moorage.sandbox.kubelet import EXIT_CODE, RUN_SECONDS
from moorage.sandbox.setup import account_kubeconfig
from moorage.scheduling.webhook_manifests import SWITCH_LABEL
from tests.support.builders import node, pod
from tests.support.cluster import Cluster, eventually
from tests.support.postgres import running_postgres

ON = ("history.enabled=true", "history.saveSeconds=0.3", "leader.leaseSeconds=3")
OPERATOR = "system:serviceaccount:kubeflow:operator"
CRON = "system:serviceaccount:kube-system:cronjob-controller"
NORA = user_of("nora")
OF_A_POD, OF_A_DEPLOYMENT = creator_key("Pod"), creator_key("Deployment")
WIDGETS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "widgets.example.com"},
    "spec": {
        "group": "example.com",
        "scope": "Namespaced",
        "names": {"kind": "Widget", "plural": "widgets"},
        "versions": [
            {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": {"type": "object"}}}
        ],
    },
}


def owner(kind, name, *, annotations=None, image="example/image:1", cards=1, **spec):
    template = {"metadata": {"labels": {"app": name}}, "spec": pod(name, cards=cards)["spec"]}
    template["spec"] |= {"schedulerName": "default-scheduler"}
    template["spec"]["containers"][0]["image"] = image
    if kind == "Deployment":
        spec |= {"selector": {"matchLabels": {"app": name}}, "template": template}
    else:
        template["spec"]["restartPolicy"] = "Never"
        template["metadata"]["annotations"] = {RUN_SECONDS: "0", **spec.pop("notes", {})}
        job = {"template": template, "backoffLimit": 0}
        spec |= job if kind == "Job" else {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job}}
    meta = {"name": name, "namespace": "default", "annotations": annotations or {}}
    return {
        "apiVersion": "apps/v1" if kind == "Deployment" else "batch/v1",
        "kind": kind,
        "metadata": meta,
        "spec": spec,
    }


def owned(manifest, by):
    reference = {key: by[key] for key in ("apiVersion", "kind")} | {"controller": True}
    manifest["metadata"]["ownerReferences"] = [
        reference | {key: by["metadata"][key] for key in ("name", "uid")}
    ]
    return manifest


def binding(kind, name, role, *users, **meta):
    subjects = [{"apiGroup": RBAC, "kind": "User", "name": user} for user in users]
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}
    head = {"apiVersion": f"{RBAC}/v1", "kind": kind, "metadata": {"name": name, **meta}}
    return head | {"roleRef": reference, "subjects": subjects}


class Impersonating(Client):
    def __init__(self, client, user):
        super().__init__(client.transport)
        self._user = user

    async def call(self, *arguments, **options):
        return await super().call(*arguments, **options, as_user=self._user)


def hands_of(cluster, user):
    return Cluster(cluster.plane, Impersonating(cluster.client, user), None)


async def apply(hands, manifest):
    params = {"fieldManager": "kubectl", "force": "true"}
    path = await hands.path(manifest)
    return json.loads(await hands.client.call("PATCH", path, manifest, params=params, content_type=APPLY))


def notes(**annotations):
    return {"metadata": {"annotations": annotations}}


@pytest.fixture
def postgres():
    with running_postgres() as server:
        yield server


async def moorage_with(kubeconfig, *arguments):
    pipe = asyncio.subprocess.PIPE
    command = (sys.executable, "-m", "moorage", *arguments, f"--kubeconfig={kubeconfig}")
    child = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    out, err = await child.communicate()
    return child.returncode, out.decode(), err.decode()


def test_an_install_without_history_neither_stamps_nor_refuses():
    assert "user.moorage.dev" not in json.dumps(install.manifests(Settings()))


async def test_users_cannot_be_forged_and_no_crash_doubles_a_record(cluster, postgres):
    url = postgres.new_database()
    database = Database(url)
    settings = (*ON, "history.ownerGroups=[example.com]", "history.ownerResources=[widgets]")
    roles = [
        m
        for m in install.manifests(Settings(overrides=settings))
        if m["metadata"]["name"] == "moorage-history"
    ]
    more = [
        WIDGETS,
        *roles,
        manifest_of("v1", "ServiceAccount", "nora"),
        binding("RoleBinding", "nora", "moorage-edit", NORA, namespace="nlp"),
        binding("ClusterRoleBinding", "authors", "cluster-admin", "ann", "bob", OPERATOR, CRON),
    ]
    cluster.admission += more
    await cluster.namespace("nlp")
    await cluster.apply(*more)
    ann, bob, operator = (hands_of(cluster, user) for user in ("ann", "bob", OPERATOR))

    def recorded():
        try:
            return answer(database, WorkloadQuestion()).items
        except DatabaseError:
            return []

    async def has_recorded(expected, field="user"):
        def found():
            return sorted((one.name.partition("-")[0], str(getattr(one, field))) for one in recorded())

        await eventually(lambda: [pair for pair in found() if pair[0] in dict(expected)] == sorted(expected))

    # Before the policy, anybody can write the annotation.
    await ann.create(node("a", cards=32), pod("early", cards=1, annotations={OF_A_POD: "bob"}))
    cluster.start_simulated_kubelet()
    cluster.start_controller_manager("job", "deployment", "replicaset")
    controller = await cluster.start_with_webhook(*settings, env={URL_VARIABLE: url})

    skipped = {SWITCH_LABEL: "ignore"}
    await ann.create(
        pod("bare", cards=1, annotations={OF_A_POD: "bob"}),
        pod("skipped", cards=1, labels=skipped),
        owner("Job", "crash", notes={EXIT_CODE: "3", OF_A_POD: "bob"}),
        owner("Job", "brief"),
    )
    await bob.create(pod("hers", cards=1, namespace="nlp"))
    web = await apply(ann, owner("Deployment", "web"))
    nightly = await bob.create(owner("CronJob", "nightly"))
    await hands_of(cluster, CRON).create(owned(owner("Job", "tick"), nightly))
    widget = await bob.create({"apiVersion": "example.com/v1", "kind": "Widget", "metadata": {"name": "w"}})
    await operator.create(owned(pod("worker", cards=1), widget))
    await ann.create(owned(pod("pretender", cards=1), widget))
    assert OF_A_DEPLOYMENT not in json.dumps(
        await ann.create(owner("Deployment", "cpu", cards=None, replicas=0))
    )
    by_ann = [(name, "ann") for name in ("bare", "crash", "brief", "web", "pretender")]
    others = [("early", "None"), ("skipped", "None"), ("tick", "bob"), ("worker", "bob"), ("hers", "bob")]
    await has_recorded([*by_ann, *others])
    await has_recorded([("crash", "3"), ("brief", "0")], "exit_code")

    # Applying or scaling another's Deployment changes neither its template nor its user. A new image does.
    again = await apply(bob, owner("Deployment", "web"))
    assert (again["spec"], again["metadata"]["annotations"][OF_A_DEPLOYMENT]) == (web["spec"], "ann")
    edited = await ann.patch(web, notes(**{OF_A_DEPLOYMENT: "bob"}))
    assert edited["metadata"]["annotations"][OF_A_DEPLOYMENT] == "ann"
    await apply(bob, owner("Deployment", "web", image="example/image:2"))
    await has_recorded([("web", "ann"), ("web", "bob")])

    # A namespace's user sees that namespace, and the totals of her team.
    noras = await account_kubeconfig(cluster.client, cluster.plane, "nora")
    noras.write_text(noras.read_text().replace('"user": "sandbox"', '"user": "sandbox", "namespace": "nlp"'))
    listed, by_user, totals, everything = await asyncio.gather(
        moorage_with(noras, "history", "-o", "json"),
        moorage_with(noras, "usage", "--by", "user,model", "-o", "json"),
        moorage_with(noras, "usage", "-o", "json"),
        moorage_with(noras, "history", "-A"),
    )
    assert [one["name"] for one in json.loads(listed[1])] == ["hers"]
    assert {(row["user"], row["model"]) for row in json.loads(by_user[1])} == {("bob", "NVIDIA A10")}
    assert {row["team"] for row in json.loads(totals[1])} == {"namespace/nlp"}
    assert everything[:2] == (1, "")
    with pytest.raises(InputError):
        await ask(cluster.client, "nlp", "history", {"namespace": "default"}, Workloads)

    # The database goes, work goes on, and then the controller is killed with its buffer.
    postgres.crash()
    await ann.create(owner("Job", "meanwhile"))
    await eventually(lambda: is_complete(cluster, "meanwhile"))
    controller.stop(0)

    # With the webhook down, or skipped, the policy alone keeps the annotation true.
    for forgery in (
        lambda: ann.create(pod("forged", cards=1, labels=skipped, annotations={OF_A_POD: "bob"})),
        lambda: ann.create(owner("Deployment", "forged", annotations={OF_A_DEPLOYMENT: "bob"})),
        lambda: ann.patch(pod("bare"), notes(**{OF_A_POD: "bob"})),
        lambda: ann.patch(pod("bare"), notes(**{OF_A_POD: None}), "status"),
        lambda: ann.patch(pod("skipped"), notes(**{OF_A_POD: "bob"})),
        lambda: ann.patch(widget, notes(**{creator_key("Widget"): "ann"})),
        lambda: apply(ann, owner("Deployment", "web", image="example/image:3")),
    ):
        with pytest.raises(ForbiddenError, match=POLICY):
            await forgery()
    await ann.patch(web, {"spec": {"revisionHistoryLimit": 3}})
    await ann.create(owner("Deployment", "unstamped", replicas=0))

    postgres.start()
    await cluster.start_controller(*settings, env={URL_VARIABLE: url})
    await has_recorded([*by_ann, *others, ("web", "bob"), ("meanwhile", "ann")])
    await has_recorded([("meanwhile", "Completed")], "state")
    stored = answer(database, PodQuestion()).items
    assert len(stored) == len({one.name for one in stored}) == len(recorded()) == 12
    assert {one.metadata.name for one in await cluster.client.list(PODS)} <= {one.name for one in stored}
    assert not any("hunter2" in log.read_text() for log in cluster.logs.glob("controller-*.log"))
    database.close()


async def is_complete(cluster, name):
    return "completionTime" in (await cluster.get(owner("Job", name)))["status"]
