"""The fleets and the pods that the scheduling benchmarks share."""

import random

from moorage.api.k8s.nodes import HOSTNAME
from tests.support.builders import node, pod, stock_node
from tests.support.gangs import team

ZONE = "topology.kubernetes.io/zone"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
SHARES = (2000, 4000, 8000, 12000, None)
NAMESPACES = [f"team-{index}" for index in range(12)]
GROUPS = [f"group-{index}" for index in range(450)]


def fleet(count, *, stock=False):
    def one(index):
        name, labels = f"node-{index}", {ZONE: f"zone-{index % 3}"}
        return stock_node(name, 8, labels=labels) if stock else node(name, 8, 24576, labels=labels)

    return [one(index) for index in range(count)]


def residents(first, last, *, apart=False):
    """Ten shares to a node, two on each of five cards. With `apart`, in apps of five that prefer to be so."""
    for index in range(first, last):
        for seat in range(10):
            host = f"node-{index}"
            app = f"app-{index // 5}-{seat}" if apart else f"app-{index % 200}"
            yield pod(
                f"{host}-{seat}",
                namespace=NAMESPACES[index // 5 % 12 if apart else index % 12],
                labels={"app": app, "instance": f"{index}-{seat}"},
                on=host,
                holding=f"GPU-{host}-{seat // 2},NVIDIA,8000,0:;",
                mib=8000,
                cpu=1,
                memory="4Gi",
                **({"affinity": _prefers_apart(app)} if apart else {}),
            )


def uneven_residents(nodes):
    """As `residents`, but no two nodes are in the same state."""
    chance = random.Random(0)
    for index in range(nodes):
        for seat in range(10):
            host, mib = f"node-{index}", chance.randrange(2000, 12000)
            holding = f"GPU-{host}-{seat // 2},NVIDIA,{mib},0:;"
            cpu = f"{chance.randrange(500, 4000)}m"
            yield pod(f"{host}-{seat}", on=host, holding=holding, mib=mib, cpu=cpu, memory="4Gi")


def full_fleet(nodes):
    """For nodes with the stock plugin: a pod on every card, and two with none. They end as soon as asked."""
    for index in range(nodes):
        for seat in range(10):
            yield pod(
                f"node-{index}-{seat}",
                namespace=NAMESPACES[index % 12],
                on=f"node-{index}",
                cards=1 if seat < 8 else None,
                cpu=1 + (index + seat) % 4,
                memory="4Gi",
                terminationGracePeriodSeconds=0,
            )


def preemptors(count, **options):
    """Of sixteen sizes, in twelve namespaces."""
    return [
        pod(
            f"urgent-{index}",
            namespace=NAMESPACES[index % 11 if index % 5 else 11],
            cards=(1, 2, 4, 8)[index % 4],
            cpu=1 + index // 4 % 4,
            memory="4Gi",
            terminationGracePeriodSeconds=0,
            **options,
        )
        for index in range(count)
    ]


def _usual(index, **options):
    """Twenty shapes: shares of four sizes and whole cards, with 1 to 4 CPUs."""
    usual = {"cards": 1, "mib": SHARES[index % 5], "cpu": 1 + index % 4, "memory": "4Gi"}
    return pod(f"pod-{index}", **usual | options)


def _replica(index, constraint, **options):
    """Of a Deployment of three."""
    app = f"web-{index // 3}"
    manifest = _usual(index // 3, labels={"app": app}, **constraint(app), **options)
    manifest["metadata"]["name"] = f"pod-{index}"
    return manifest


def _term(app):
    return {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": app}}}


def _prefers_apart(app):
    return {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": _term(app)}]}}


def _spread(app):
    by_zone = _term(app) | {"topologyKey": ZONE, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}
    return {"topologySpreadConstraints": [by_zone]}


def _alone(job):
    others = [{"key": "job", "operator": "Exists"}, {"key": "job", "operator": "NotIn", "values": [job]}]
    term = {"topologyKey": HOSTNAME, "labelSelector": {"matchExpressions": others}}
    return {"labels": {"job": job}, "affinity": {"podAntiAffinity": {REQUIRED: [term]}}}


def _indexed(index, **options):
    labels = {"job-name": "sweep", "batch.kubernetes.io/job-completion-index": str(index)}
    return _usual(index, **{"mib": 4000, "cpu": 1, "labels": labels} | options)


def _unique(index, **options):
    return _usual(index, **{"mib": 1000 + 7 * index % 11000, "cpu": f"{500 + index}m"} | options)


ONE_JOB_TO_A_NODE = "one-job-to-a-node"
CASES = {
    "plain": _usual,
    "zone-spread": lambda index, **options: _replica(index, _spread, **options),
    "required-anti-affinity": lambda index, **options: _replica(
        index, lambda app: {"affinity": {"podAntiAffinity": {REQUIRED: [_term(app)]}}}, **options
    ),
    "preferred-anti-affinity": lambda index, **options: _replica(
        index, lambda app: {"affinity": _prefers_apart(app)}, **options
    ),
    ONE_JOB_TO_A_NODE: lambda index, **options: _usual(index, **_alone(f"new-{index}"), **options),
    "indexed-job": _indexed,
    "all-shapes": _unique,
}


def waiting(case, count, nodes, **options):
    """With one job to a node, no more than there are nodes for."""
    if case == ONE_JOB_TO_A_NODE:
        count = min(count, nodes // 2)
    return [CASES[case](index, **options) for index in range(count)]


def running(case, nodes):
    """The pods that a case needs besides the residents: a job on every other node."""
    rows = range(0, nodes - 1, 2) if case == ONE_JOB_TO_A_NODE else ()
    return [pod(f"old-{row}", on=f"node-{row}", cpu=1, **_alone(f"old-{row}")) for row in rows]


def team_tree():
    """500 Teams: 5 divisions of 9 departments of 10 groups. Some groups run above their quota."""

    def one(name, *namespaces, quota, **spec):
        return team(name, *namespaces, quota={"gpus": quota}, limit={"gpus": 8 * quota}, **spec)

    for index in range(5):
        yield one(f"division-{index}", quota=1000, weight=1 + index)
    for index in range(45):
        yield one(f"department-{index}", quota=110, parent=f"division-{index // 9}")
    for index, name in enumerate(GROUPS):
        yield one(name, name, quota=5 + index % 10, parent=f"department-{index // 10}", weight=1 + index % 3)


def dealt_to_groups(pods):
    """The pods, in the namespaces of `team_tree` by turns."""
    return [
        manifest | {"metadata": manifest["metadata"] | {"namespace": GROUPS[index % len(GROUPS)]}}
        for index, manifest in enumerate(pods)
    ]
