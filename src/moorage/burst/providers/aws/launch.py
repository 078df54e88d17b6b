"""Launches one machine. boto3 blocks, so this runs in a thread."""

import base64
from collections.abc import Sequence
from typing import Any

import structlog

from moorage import clock
from moorage.api.v1alpha1.pools import Tier
from moorage.burst.identity import Installation, digest
from moorage.burst.provider import CloudError, Fault, Instance, Order, State
from moorage.burst.providers.aws.errors import classify, translated, unless
from moorage.burst.providers.aws.settings import AwsSettings
from moorage.burst.providers.aws.user_data import user_data
from moorage.burst.workload import Port

log = structlog.get_logger()

INSTALLATION_TAG, PRICE_TAG = "moorage.dev/installation", "moorage.dev/hourly-usd"
START_TAG = "moorage.dev/reports-start"
"""On a machine whose console says when its container starts. Those of earlier releases lack it."""
_IMAGE_SECONDS = 3600


class Launcher:
    def __init__(self, installation: Installation, settings: AwsSettings) -> None:
        self._installation, self._settings = installation, settings
        self._images: dict[str, tuple[float, Any]] = {}

    def launch(self, ec2: Any, order: Order, deadline: float) -> Instance:
        try:
            with translated():
                overrides = self._prepare(ec2, order)
        except CloudError as error:
            fault = Fault.UNAVAILABLE if error.fault is Fault.UNKNOWN else error.fault
            raise CloudError(fault, str(error)) from None
        spot = order.offer.capacity_type is Tier.SPOT
        tags = {"Name": order.name, INSTALLATION_TAG: self._installation.id, PRICE_TAG: str(order.hourly_usd)}
        tags[START_TAG] = "true"
        try:
            # A thread cannot be cancelled, and must not launch what the claim has since given up on.
            if clock.monotonic() > deadline:
                raise CloudError(Fault.UNAVAILABLE, "the launch took too long to prepare")
            template = {"LaunchTemplateName": order.name, "Version": "$Latest"}
            capacity = {
                "TotalTargetCapacity": 1,
                "DefaultTargetCapacityType": "spot" if spot else "on-demand",
            }
            reply = ec2.create_fleet(
                Type="instant",
                ClientToken=order.name,
                LaunchTemplateConfigs=[{"LaunchTemplateSpecification": template, "Overrides": overrides}],
                TargetCapacitySpecification=capacity,
                TagSpecifications=[_tags("instance", tags)],
                **({"SpotOptions": {"AllocationStrategy": "price-capacity-optimized"}} if spot else {}),
            )
        finally:
            try:
                with translated():
                    ec2.delete_launch_template(LaunchTemplateName=order.name)
            except CloudError as error:
                log.warning("launch template is left for later", name=order.name, error=error.fault)
        ids = [instance_id for group in reply.get("Instances", ()) for instance_id in group["InstanceIds"]]
        if not ids:
            errors = [(e.get("ErrorCode", ""), e.get("ErrorMessage", "")) for e in reply.get("Errors", ())]
            doubtful = any(code.startswith(("Internal", "Unavailable", "Service")) for code, _ in errors)
            raise classify(errors, Fault.UNKNOWN if doubtful else Fault.REJECTED)
        return Instance(ids[0], order.name, State.PENDING, order.offer.region, order.hourly_usd)

    def _prepare(self, ec2: Any, order: Order) -> list[dict[str, str]]:
        """Makes the launch template, and returns the places to try."""
        machine = order.offer.accelerator_id
        subnets = self._subnets(ec2, order.offer.region, machine)
        data = self._template(ec2, order, subnets[0]["VpcId"])
        with unless("InvalidLaunchTemplateName.AlreadyExistsException"), translated():
            tags = [_tags("launch-template", {INSTALLATION_TAG: self._installation.id})]
            ec2.create_launch_template(
                LaunchTemplateName=order.name, LaunchTemplateData=data, TagSpecifications=tags
            )
        # A spot price moves, and the budget counts the offer's.
        cap = {"MaxPrice": str(order.hourly_usd)} if order.offer.capacity_type is Tier.SPOT else {}
        return [{"InstanceType": machine, "SubnetId": subnet["SubnetId"], **cap} for subnet in subnets]

    def _subnets(self, ec2: Any, region: str, machine: str) -> list[Any]:
        """One for each zone that offers the machine, since a fleet takes no more."""
        settings = self._settings
        offered = ec2.describe_instance_type_offerings(
            LocationType="availability-zone", Filters=filters({"instance-type": machine})
        )
        zones = {offering["Location"] for offering in offered["InstanceTypeOfferings"]}
        query: dict[str, object]
        if settings.subnets.get(region):
            kind, query = "subnet from the setting subnets", {"SubnetIds": list(settings.subnets[region])}
        elif vpc := settings.vpcs.get(region):
            kind, query = f"subnet of {vpc}", {"Filters": filters({"vpc-id": vpc})}
        else:
            kind, query = "default subnet", {"Filters": filters({"default-for-az": "true"})}
        found = sorted(ec2.describe_subnets(**query)["Subnets"], key=lambda s: s["AvailableIpAddressCount"])
        roomiest = {s["AvailabilityZone"]: s for s in found if s["AvailabilityZone"] in zones}
        if not roomiest:
            raise CloudError(Fault.UNSUPPORTED_ACCELERATOR, f"no zone with a {kind} offers {machine}")
        return list(roomiest.values())

    def _template(self, ec2: Any, order: Order, vpc: str) -> dict[str, object]:
        settings, workload, region = self._settings, order.workload, order.offer.region
        image = self._image(ec2, region)
        disk = {
            "VolumeSize": settings.disk_gib + workload.disk_gib,
            "VolumeType": "gp3",
            "Encrypted": True,
            "DeleteOnTermination": True,
        }
        if region in settings.kms_keys:
            disk["KmsKeyId"] = settings.kms_keys[region]
        groups = [self._group(ec2, vpc, workload.published), *settings.security_groups.get(region, ())]
        # One hop keeps the container from the role, and from the user data with the registry's password.
        hops = 2 if settings.share_role else 1
        data: dict[str, object] = {
            "ImageId": image["ImageId"],
            "UserData": base64.b64encode(user_data(workload)).decode(),
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": hops},
            "BlockDeviceMappings": [{"DeviceName": image["RootDeviceName"], "Ebs": disk}],
            "SecurityGroupIds": groups,
        }
        if profile := settings.instance_profile:
            data["IamInstanceProfile"] = {"Arn" if profile.startswith("arn:") else "Name": profile}
        return data

    def _image(self, ec2: Any, region: str) -> Any:
        settings = self._settings
        if region not in self._images or self._images[region][0] < clock.monotonic():
            by_name = {"Owners": [settings.image_owner], "Filters": filters({"name": settings.image_name})}
            query = {"ImageIds": [settings.images[region]]} if region in settings.images else by_name
            if not (images := ec2.describe_images(**query)["Images"]):
                raise CloudError(Fault.DENIED, f"{region} has no machine image named {settings.image_name}")
            self._images[region] = (
                clock.monotonic() + _IMAGE_SECONDS,
                max(images, key=lambda i: i["CreationDate"]),
            )
        return self._images[region][1]

    def _group(self, ec2: Any, vpc: str, ports: Sequence[Port]) -> str:
        """A security group that admits just these ports. The default one would let pods reach each other."""
        numbers = sorted(port.number for port in ports)
        name = f"{self._installation.prefix}ports-{digest(*map(str, numbers), length=8)}"
        query = filters({"group-name": name, "vpc-id": vpc})
        if not ec2.describe_security_groups(Filters=query)["SecurityGroups"]:
            with unless("InvalidGroup.Duplicate"), translated():
                ec2.create_security_group(GroupName=name, VpcId=vpc, Description=f"Moorage: ports {numbers}")
        groups = ec2.describe_security_groups(Filters=query)["SecurityGroups"]
        if not groups:
            raise CloudError(Fault.UNAVAILABLE, f"the security group {name} is not visible yet")
        for number in set(numbers) - {rule.get("FromPort") for rule in groups[0]["IpPermissions"]}:
            rule = {
                "IpProtocol": "tcp",
                "FromPort": number,
                "ToPort": number,
                "IpRanges": [{"CidrIp": "0.0.0.0/0"}],
            }
            with unless("InvalidPermission.Duplicate"), translated():
                ec2.authorize_security_group_ingress(GroupId=groups[0]["GroupId"], IpPermissions=[rule])
        return str(groups[0]["GroupId"])


def filters(values: dict[str, str]) -> list[dict[str, Any]]:
    return [{"Name": name, "Values": [value]} for name, value in values.items()]


def _tags(resource: str, tags: dict[str, str]) -> dict[str, Any]:
    return {"ResourceType": resource, "Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}
