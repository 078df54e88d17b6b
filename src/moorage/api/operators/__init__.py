"""The kinds that other projects define: PodGroups, the owners of gangs, and OpenStack's Hypervisor."""
