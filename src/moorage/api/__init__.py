"""Typed objects and wire formats. Each struct declares only the fields that Moorage reads.

`k8s` has Kubernetes' own kinds, `v1alpha1` Moorage's, `hami` HAMi's annotations, and `operators` the kinds of
other projects. `cel` runs device selectors. The modules beside them are what those share: read `meta` first.
"""
