"""Making a job that is too large for the host fail, rather than get its process killed with every session in it.

Linux grants memory that it does not have, and kills a process later. Under a limit, the allocation itself fails.
"""

import resource

import psutil

from worldsvc import cgroups

_USABLE_SHARE = 0.9
_ORIGINAL = resource.getrlimit(resource.RLIMIT_DATA)


def available_memory() -> int:
    """What the machine has free, or less if a container's limit is nearer."""
    within_limits = (max(limit - used, 0) for limit, used in cgroups.memory_limits())
    return min([psutil.virtual_memory().available, *within_limits])


def total_memory() -> int:
    """The machine's, or a container's limit if that is less."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in cgroups.memory_limits())])


def cap_allocations() -> None:
    if psutil.LINUX and _ORIGINAL[0] == resource.RLIM_INFINITY:
        cap = psutil.Process().memory_info().data + int(_USABLE_SHARE * available_memory())
        resource.setrlimit(resource.RLIMIT_DATA, (cap, _ORIGINAL[1]))


def lift_cap() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, _ORIGINAL)
