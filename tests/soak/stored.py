"""Reads stored objects for the checks, from the documented formats and with none of the product's code."""

import json
import math
from datetime import datetime

REGISTRATION = "hami.io/node-nvidia-register"
ALLOCATED = "hami.io/vgpu-devices-allocated"
LEADER = "moorage-system/moorage-controller"
ROLE = "soak/role"
"""The label that says what the churn made a pod for."""
KEPT = "soak/kept"
"""The annotation of a pod that is not deleted as soon as it has ended."""


def notes(item):
    return item["metadata"].get("annotations", {})


def labels(item):
    return item["metadata"].get("labels", {})


def name_of(item):
    meta = item["metadata"]
    return f"{meta['namespace']}/{meta['name']}" if "namespace" in meta else meta["name"]


def instant(text, default=math.inf):
    return datetime.fromisoformat(text).timestamp() if text else default


def condition(item, kind):
    return next((c for c in item.get("status", {}).get("conditions", ()) if c["type"] == kind), {})


def node_of(pod):
    return pod["spec"].get("nodeName", "") if pod else ""


def ended(pod):
    return pod["status"].get("phase") in ("Succeeded", "Failed")


def cards_of(node):
    return {card["id"]: card for card in json.loads(notes(node).get(REGISTRATION, "[]"))} if node else {}


def grants(pod):
    """Each as (card, MiB, cores). The soak's pods have one container."""
    fields = (grant.split(",") for grant in notes(pod).get(ALLOCATED, "").rstrip(";").split(":") if grant)
    return [(card, int(mib), int(cores)) for card, _, mib, cores in fields]


def asked(pod, resource):
    """The API server writes 8000 as 8k."""
    text = pod["spec"]["containers"][0].get("resources", {}).get("limits", {}).get(resource, "0")
    return int(text.replace("k", "000"))


def running_on(world, node):
    """A pod that is being deleted still runs."""
    return [pod for pod in world["pods"].values() if node_of(pod) == node and not ended(pod)]


def team_of(world, item):
    namespace = item["metadata"]["namespace"]
    teams = (name for name, team in world["teams"].items() if namespace in team["spec"]["namespaces"])
    return next(teams, namespace)


def preemptible(pod):
    return labels(pod).get("moorage.dev/preemptible") == "true"
