"""Classes EC2's error codes. Of several, the one that says most about what to do next wins."""

import contextlib
from collections.abc import Iterator, Sequence

import botocore.exceptions

from moorage.burst.provider import CloudError, Fault

_CODES = {
    Fault.AUTH: (
        *("UnauthorizedOperation", "AuthFailure", "Blocked", "OptInRequired", "PendingVerification"),
        *("InvalidClientTokenId", "SignatureDoesNotMatch", "RequestExpired", "ExpiredToken"),
        "AuthFailure.ServiceLinkedRoleCreationNotPermitted",
    ),
    Fault.THROTTLED: ("RequestLimitExceeded", "Throttling", "ThrottlingException"),
    Fault.QUOTA: ("InstanceLimitExceeded", "VcpuLimitExceeded", "VolumeLimitExceeded"),
    Fault.NO_CAPACITY: (
        *("InsufficientInstanceCapacity", "InsufficientHostCapacity", "Unsupported", "UnfulfillableCapacity"),
        *("InvalidFleetConfiguration", "SpotMaxPriceTooLow", "MaxSpotInstanceCountExceeded"),
        "InsufficientFreeAddressesInSubnet",
    ),
    # EC2 takes a moment to see what has just been made.
    Fault.UNAVAILABLE: (
        *("InvalidLaunchTemplateName.NotFoundException", "InvalidLaunchTemplateId.NotFound"),
        "InvalidGroup.NotFound",
    ),
}
_UNSENT = (botocore.exceptions.EndpointConnectionError, botocore.exceptions.ConnectTimeoutError)


class _ApiError(CloudError):
    def __init__(self, code: str, cause: CloudError) -> None:
        super().__init__(cause.fault, str(cause))
        self.code = code


def classify(errors: Sequence[tuple[str, str]], otherwise: Fault) -> CloudError:
    """`errors` are pairs of code and message."""
    for fault, codes in _CODES.items():
        for code, message in errors:
            if code in codes:
                return CloudError(fault, f"{code}: {message}")
    if not errors:
        return CloudError(Fault.NO_CAPACITY, "EC2 made no instance, and gave no reason")
    return CloudError(otherwise, ": ".join(errors[0]))


@contextlib.contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except botocore.exceptions.ClientError as error:
        code, message = (error.response.get("Error", {}).get(key) or "" for key in ("Code", "Message"))
        refused = 400 <= error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500) < 500
        raise _ApiError(
            code, classify([(code, message)], Fault.REJECTED if refused else Fault.UNKNOWN)
        ) from None
    except _UNSENT as error:
        raise CloudError(Fault.UNAVAILABLE, str(error)) from None
    except botocore.exceptions.BotoCoreError as error:
        raise CloudError(Fault.UNKNOWN, str(error)) from None


@contextlib.contextmanager
def unless(*codes: str) -> Iterator[None]:
    try:
        yield
    except _ApiError as error:
        if error.code not in codes:
            raise
