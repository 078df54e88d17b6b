"""The checks. Each module has `check(observed)`, which yields nothing on a sound cluster."""

from moorage.doctor.checks import devices, hami_settings, install, nodes, pods, rivals, webhook
from moorage.doctor.findings import Diagnosis, merged
from moorage.doctor.observed import Observed


def diagnose(observed: Observed) -> list[Diagnosis]:
    modules = (install, webhook, nodes, rivals, devices, hami_settings, pods)
    return merged(finding for module in modules for finding in module.check(observed))
