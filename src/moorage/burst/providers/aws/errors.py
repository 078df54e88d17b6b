"""Classes EC2's error codes. Of several, the one that says most about what to do next wins."""

from collections.abc import Sequence

from moorage.burst.provider import CloudError, Fault

_CODES = {
    Fault.AUTH: (
        *("UnauthorizedOperation", "AuthFailure", "Blocked", "OptInRequired", "PendingVerification"),
        *("InvalidClientTokenId", "SignatureDoesNotMatch", "RequestExpired", "ExpiredToken"),
    ),
    Fault.THROTTLED: ("RequestLimitExceeded", "Throttling", "ThrottlingException"),
    Fault.QUOTA: ("InstanceLimitExceeded", "VcpuLimitExceeded"),
    Fault.NO_CAPACITY: (
        *("InsufficientInstanceCapacity", "InsufficientHostCapacity", "Unsupported", "UnfulfillableCapacity"),
        *("InvalidFleetConfiguration", "SpotMaxPriceTooLow", "MaxSpotInstanceCountExceeded"),
    ),
}


def classify(errors: Sequence[tuple[str, str]], otherwise: Fault) -> CloudError:
    """`errors` are pairs of code and message."""
    for fault, codes in _CODES.items():
        for code, message in errors:
            if code in codes:
                return CloudError(fault, f"{code}: {message}")
    if not errors:
        return CloudError(Fault.NO_CAPACITY, "EC2 made no instance, and gave no reason")
    return CloudError(otherwise, ": ".join(errors[0]))
