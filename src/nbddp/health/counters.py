"""What a GPU's counters mean."""

from collections.abc import Mapping

from nbddp.health.findings import Fault

# Corrected errors and pages that are already retired are ECC doing its work, so they are only reported.
_DAMAGE = {
    "ecc_uncorrected": "ECC errors that could not be corrected, since the driver was loaded",
    "retirement_pending": "a damaged page is in use until the GPU is reset",
    "remapping_pending": "a damaged row is in use until the GPU is reset",
    "remapping_failed": "a damaged row could not be remapped",
}
_THROTTLED = "throttled_by_"


def damage(counters: Mapping[str, int]) -> Fault | None:
    found = [f"{name}={counters[name]}: {meaning}" for name, meaning in _DAMAGE.items() if counters.get(name)]
    return Fault("device_error", "; ".join(found)) if found else None


def throttling(counters: Mapping[str, int]) -> str:
    """Words to add to a device's evidence. Healthy GPUs throttle under load too, so this is no fault by itself."""
    causes = [name.removeprefix(_THROTTLED) for name, on in counters.items() if on and name.startswith(_THROTTLED)]
    return f"; throttled by {' and '.join(causes).replace('_', ' ')}" if causes else ""
