"""What `moorage explain` says of a gang's place in the network."""

from collections.abc import Iterator

from moorage.api.k8s.pods import Pod
from moorage.api.operators.gangs import gang_key
from moorage.api.operators.owners import GANG_JOBS
from moorage.errors import some
from moorage.placement.gangs.groups import GangTerms, all_groups
from moorage.placement.model.topology import above_nodes, domain_of
from moorage.runtime.runtime import Runtime


def explain_topology(runtime: Runtime, pod: Pod, key: str) -> Iterator[str]:
    if not key and gang_key(pod, from_owners=True):
        yield "It is in no gang, since the setting scheduling.gangsFromOwners is off."
    if not key and runtime.gangs_from_owners:
        jobs = (
            runtime.informer(GANG_JOBS).get(f"{pod.metadata.namespace}/{one.name}")
            for one in pod.metadata.owner_references
        )
        yield from (job.mistake for job in jobs if job and job.mistake)
    gang = runtime.cycle.gangs.get(key)
    if gang is None or not isinstance(gang.terms, GangTerms):
        return

    ledger = runtime.ledger
    running = gang.running_members(ledger, gang.running(ledger))
    levels = above_nodes(gang.terms.levels)
    domains = {domain_of(member.host.labels, levels) for member in running if levels}
    if names := sorted("/".join(value or "-" for _, value in domain) for domain in domains if domain):
        yield f"Its gang runs in {levels[-1]} {some(names)}."

    with_cards = [host_state.host for host_state in ledger.host_states() if host_state.host.cards]
    groups = list(all_groups(gang.terms.root))
    for label in sorted({group.preferred for group in groups} - {""}):
        if not any(label in host.labels for host in with_cards):
            yield f"It prefers one {label}, and no node with cards has that label."
