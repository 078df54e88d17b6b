"""The settings under `burst.providers.aws`."""

from typing import Annotated

from msgspec import Meta

from moorage.runtime.settings import Section


class AwsSettings(Section):
    endpoint_url: str | None = None
    image_name: str = "al2023-ami-ecs-gpu-hvm-*-x86_64-ebs"
    image_owner: str = "amazon"
    images: dict[str, str] = {}
    """AMI ids by region, in place of the newest of that name."""
    disk_gib: Annotated[int, Meta(ge=30)] = 100
    instance_profile: str = ""
    """A name or an ARN. Its role pulls from ECR, and mounts S3 and EFS."""
    share_role: bool = False
    """Whether the container may use the role too. It can then also read the machine's user data."""
    vpcs: dict[str, str] = {}
    subnets: dict[str, tuple[str, ...]] = {}
    security_groups: dict[str, tuple[str, ...]] = {}
    """By region, as are `vpcs`, `subnets` and `kms_keys`. They are added to Moorage's own group."""
    kms_keys: dict[str, str] = {}
    live_prices: bool | None = None
    """Default: on, unless the catalog has been replaced."""
