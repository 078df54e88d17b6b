"""Rewrites other systems' queues as Teams, for `moorage convert`. Whatever is not carried over is named.

There is a module for each system, and `drafts` has what they share.
"""

from moorage.api.conversion import JointConverter
from moorage.teams.commands.convert import kai, kueue, volcano

CONVERTERS = (
    JointConverter(kueue.GROUP, "ClusterQueue", kueue.cluster_queue),
    JointConverter(kueue.GROUP, "LocalQueue", kueue.local_queue),
    JointConverter(kueue.GROUP, "Cohort", kueue.cohort),
    JointConverter(kai.GROUP, "Queue", kai.queue),
    JointConverter(volcano.GROUP, "Queue", volcano.queue),
)
