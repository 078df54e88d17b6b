"""What NVML shows of one card's health. Most cards and drivers lack some of it."""

from typing import Any, NamedTuple

import pynvml

from moorage.agent.causes import Check, recovery_check
from moorage.agent.inventory import nvlink_peers, optional


class CardHealth(NamedTuple):
    address: str
    """On the PCI bus."""
    nvlinks: int
    """How many are active."""
    findings: dict[Check, str]


def check_card(handle: Any) -> CardHealth:
    findings = {}
    if code := optional(lambda: _recovery_action(handle), 0):
        findings[recovery_check(code)] = f"NVML's recovery action is {code}"

    kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if errors := optional(lambda: pynvml.nvmlDeviceGetTotalEccErrors(handle, *kind), 0):
        findings[Check.UNCORRECTED_ECC] = f"uncorrected ECC errors since the driver was loaded: {errors}"

    _, _, is_pending, has_failed = optional(lambda: pynvml.nvmlDeviceGetRemappedRows(handle), (0, 0, 0, 0))
    if has_failed:
        findings[Check.REMAP_FAILED] = "a bad row of its memory could not be remapped"
    elif is_pending or optional(lambda: pynvml.nvmlDeviceGetRetiredPagesPendingStatus(handle), 0):
        findings[Check.REMAP_PENDING] = "bad memory will be taken out of use at its next reset"

    # The link's generation drops whenever the card is idle, so only the width is compared.
    width = optional(lambda: pynvml.nvmlDeviceGetCurrPcieLinkWidth(handle), 0)
    widest = optional(lambda: pynvml.nvmlDeviceGetMaxPcieLinkWidth(handle), 0)
    if 0 < width < widest:
        findings[Check.NARROW_LINK] = f"its PCIe link is x{width}, and could be x{widest}"

    address = optional(lambda: pynvml.nvmlDeviceGetPciInfo(handle).busId, "")
    return CardHealth(address, len(list(nvlink_peers(handle))), findings)


def _recovery_action(handle: Any) -> int:
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    return int(field.value.uiVal) if field.nvmlReturn == pynvml.NVML_SUCCESS else 0
