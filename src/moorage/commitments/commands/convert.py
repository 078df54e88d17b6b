"""Rewrites Cortex's objects for `moorage convert`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec

from moorage.api.conversion import Converter, JointConverter, rewritten
from moorage.api.crd import Manifest
from moorage.api.v1alpha1.commitments import COMMITMENTS, CommitmentSpec
from moorage.api.v1alpha1.pipelines import PIPELINES, Domain, PipelineSpec
from moorage.api.v1alpha1.reservations import RESERVATIONS, ReservationSpec, read_resources
from moorage.commitments.commands.convert_settings import convert_config
from moorage.commitments.decisions.pipelines import UnknownStepError, compile_pipeline
from moorage.commitments.routes.liquid.changes import commitment_name
from moorage.errors import InputError, quoted

CORTEX = "cortex.cloud"
_POD_STEPS = {"nodeaffinity": "node-affinity", "taint": "taints", "binpack": "packing"}
_BUILT_IN = ("nodeavailable", "nodecapacity", "noop")


def _take(source: object, where: str, kept: str, dropped: str = "") -> Manifest:
    """The fields `kept`, of a mapping that has no others but those `dropped`."""
    if not isinstance(source, dict):
        raise InputError(f"{where} is not a mapping")
    for field in sorted(source.keys() - {*kept.split(), *dropped.split()}):
        raise InputError(f"{where}: the field {quoted(field)} has no counterpart")
    return {
        field: value for field, value in source.items() if field in kept.split() and value not in (None, "")
    }


def _checked(spec: Manifest, shape: Any) -> Any:
    try:
        return msgspec.convert(spec, shape)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("`$", "`spec")) from error


def _times(**times: datetime | None) -> Manifest:
    """In the one spelling that the API server takes."""
    return {field: msgspec.to_builtins(time) for field, time in times.items() if time}


def _committed_resource(source: Manifest) -> Iterator[Manifest | str]:
    kept = "commitmentUUID flavorGroupName resourceType amount availabilityZone projectID domainID state"
    spec = _take(source.get("spec"), "spec", f"{kept} startTime endTime allowRejection", "schedulingDomain")
    spec = {
        {"startTime": "start", "endTime": "end"}.get(field, field): value for field, value in spec.items()
    }
    # Cortex's default is the opposite of ours.
    spec.setdefault("allowRejection", False)
    for field in ("flavorGroupName", "resourceType", "amount", "projectID"):
        if field not in spec:
            raise InputError(f"spec.{field} is required")
    typed = _checked(spec, CommitmentSpec)
    if not read_resources({"memory": typed.amount}):
        raise InputError("spec.amount must be more than 0")
    if typed.window[1] <= typed.window[0]:
        raise InputError("spec.endTime must be after spec.startTime")
    yield rewritten(source, COMMITMENTS, spec | _times(start=typed.start, end=typed.end))


def _reservation(source: Manifest) -> Iterator[Manifest | str]:
    kept = "type availabilityZone resources startTime endTime targetHost"
    kept += " committedResourceReservation failoverReservation"
    spec = _take(source.get("spec"), "spec", kept, "schedulingDomain inFlightReservation")
    status = source.get("status") if isinstance(source.get("status"), dict) else None
    if spec.get("type") == "InFlightReservation":
        yield "it is left out, since it holds room only while Cortex waits for a VM"
        return
    if status and status.get("host"):
        spec.setdefault("targetHost", status["host"])
    if spec.get("type") == "FailoverReservation":
        cover = _take(spec.get("failoverReservation", {}), "spec.failoverReservation", "resourceGroup")
        reported = (status or {}).get("failoverReservation") or {}
        users = _take(reported, "status.failoverReservation", "allocations", "lastChanged acknowledgedAt")
        spec["failoverReservation"] = cover | users
    else:
        spec["committedResourceReservation"] = part = _take(
            spec.get("committedResourceReservation", {}),
            "spec.committedResourceReservation",
            "resourceName resourceGroup commitmentUUID projectID domainID allocations",
            "parentGeneration creator",
        )
        if uuid := part.get("commitmentUUID"):
            spec["commitment"] = commitment_name(uuid)
    typed = _checked(spec, ReservationSpec)
    if not read_resources(typed.resources):
        raise InputError("spec.resources is required")
    yield rewritten(source, RESERVATIONS, spec | _times(startTime=typed.start_time, endTime=typed.end_time))


def _pipeline(source: Manifest) -> Iterator[Manifest | str]:
    kept = "schedulingDomain type description ignorePreselection filters weighers"
    spec = _take(source.get("spec"), "spec", kept, "createDecisions createHistory detectors")
    if spec.get("type") == "detector" or source["spec"].get("detectors"):
        raise InputError("spec.type: descheduling VMs is not supported, so there are no detectors")
    if spec.get("schedulingDomain") not in (Domain.NOVA, Domain.PODS):
        raise InputError("spec.schedulingDomain: only nova and pods have a counterpart")
    typed: PipelineSpec = _checked(spec, PipelineSpec)
    if typed.scheduling_domain is Domain.PODS:
        for field in ("filters", "weighers"):
            steps = [step for step in spec.get(field, ()) if step["name"] not in _BUILT_IN]
            if any(step["name"] == "binpack" and step.pop("params", None) for step in steps):
                yield "binpack becomes packing, which weighs cards and takes no params"
            spec[field] = [step | {"name": _POD_STEPS.get(step["name"], step["name"])} for step in steps]
        yield "pods use it once it is named pods, or the setting commitments.podPipeline names it"
    try:
        compile_pipeline("", _checked(spec, PipelineSpec))
    except UnknownStepError as error:
        raise InputError(str(error).partition(". Use one of")[0]) from error
    yield rewritten(source, PIPELINES, spec)
    if any(param.key == "domainNamePrefixes" for step in typed.filters for param in step.params):
        yield (
            "a converted commitment has no domainName. Set commitments.limes.url, "
            "so that its slots keep to the hosts of its domain too"
        )


CONVERTERS = (
    Converter(CORTEX, "CommittedResource", _committed_resource),
    Converter(CORTEX, "Reservation", _reservation),
    Converter(CORTEX, "Pipeline", _pipeline),
    JointConverter("", "ConfigMap", convert_config),
)
