"""Which scenarios run on a device, beside those that are written for one."""

from tests.scenarios.rows import collectives, frameworks, gpus, libraries, parting
from tests.support.jobs import SIMULATED_GPUS

WITH_A_RECORDER = tuple(name for name in SIMULATED_GPUS if "unrecorded" not in name)
_WITH_DDP_OR_FSDP = ("with_ddp.py", "with_fsdp.py")
_OTHERWISE_ON_A_DEVICE = (
    "group_is_made_by_one_rank",  # NCCL connects only when a group is used.
    "ddp_join_no_sync_and_handles",  # First calls block as they connect, so these do hang.
    "ddp_leaves_a_module_unused",  # The host gets to its next forward pass, where DDP raises.
)


def _under_torch(*modules):
    rows = (each for module in modules for each in module.SCENARIOS if "torch" in each.frameworks)
    return [each for each in rows if each.name not in _OTHERWISE_ON_A_DEVICE]


PORTABLE = _under_torch(collectives, parting, frameworks)
"""These put their tensors on a GPU where there is one."""
FROM_THE_HOST = PORTABLE + [
    each for each in _under_torch(libraries) if each.script in _WITH_DDP_OR_FSDP
]
ON_A_REAL_GPU = [each for each in gpus.SCENARIOS if "torch-simulated" in each.frameworks] + PORTABLE
