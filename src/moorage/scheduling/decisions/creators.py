"""What the webhook does for history: it writes on a pod, or on what makes pods, whose work that is."""

from typing import Any

from moorage.api.crd import Manifest
from moorage.api.v1alpha1.creators import BUILT_IN_OWNERS, Creator, creator_key


def with_creator(new: Manifest, old: Manifest | None, user: str) -> Manifest:
    """The object as it should be stored. `old` is None for one that is being created.

    An update keeps the annotation as it was, unless it changes the containers that the object would run.
    No template is touched, so this never causes a rollout.
    """
    key = creator_key(new.get("kind", "Pod"))
    if old is None or _containers(old) != _containers(new):
        value: str | None = str(Creator(user, _controller_uid(new)))
    else:
        value = _annotations(old).get(key)
    annotations = _annotations(new)
    if annotations.get(key) == value:
        return new
    others = {name: text for name, text in annotations.items() if name != key}
    annotations = others if value is None else others | {key: value}
    return new | {"metadata": new["metadata"] | {"annotations": annotations}}


def _annotations(item: Manifest) -> dict[str, str]:
    return item["metadata"].get("annotations") or {}


def _controller_uid(item: Manifest) -> str:
    owners = item["metadata"].get("ownerReferences") or ()
    return next((owner.get("uid", "") for owner in owners if owner.get("controller")), "")


def _containers(item: Manifest) -> Any:
    """None for a pod and for an operator's kind, which stay with whoever created them."""
    if item.get("apiVersion", "").partition("/")[0] not in BUILT_IN_OWNERS:
        return None
    spec = item.get("spec", {})
    spec = spec.get("jobTemplate", {}).get("spec", spec)
    return spec.get("template", {}).get("spec", {}).get("containers")
