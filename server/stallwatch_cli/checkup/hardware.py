"""Checks the node's GPUs and ports, and NCCL's plugin. A node without such hardware has no line."""

from collections.abc import Iterator, Mapping

from stallwatch_agent import fabric
from stallwatch_agent.nccl import setup
from stallwatch_agent.nvml.helper import Snapshot, has_driver, look_once
from stallwatch_cli.checkup.result import Result
from stallwatch_server.diagnosis.facts.gpus import meaning_of
from stallwatch_server.text.words import counted


def gpu_faults(snapshot: Snapshot) -> list[str]:
    """Say what is wrong with the node's GPUs at this moment."""
    errors = ((gpu, meaning_of(error)) for gpu in snapshot.gpus for error in gpu.errors)
    grave = ("fatal", "damage")
    faults = [f"GPU {gpu.index} {each.what}" for gpu, each in errors if each.gravity in grave]
    is_silent = not snapshot.is_ready and not snapshot.failure
    return faults + ["the GPU driver does not answer"] * is_silent


def _check_gpus() -> Result:
    found = look_once()
    if found.failure:
        what = f"their health is not seen ({found.failure})"
        return Result("gpus", "partly", what, "see whether `nvidia-smi` works here.")
    if faults := gpu_faults(found):
        return Result("gpus", "partly", "; ".join(faults), "tell the node's operators.")
    return Result("gpus", "ok", f"{counted(len(found.gpus), 'GPU')}, with no error")


def _check_plugin(environment: Mapping[str, str], has_gpus: bool) -> Result | None:
    if not setup.PLUGIN.is_file():
        advice = "install a C compiler, and then stallwatch again."
        what = f"--nccl-plugin cannot be used: {setup.NOT_BUILT}"
        return Result("nccl", "partly" if has_gpus else "ok", what, advice)
    if not has_gpus:
        return None
    if reason := setup.why_not(environment):
        return Result("nccl", "ok", f"--nccl-plugin would have no effect: {reason}")
    return Result("nccl", "ok", "the plugin is ready for --nccl-plugin on")


def check_hardware(environment: Mapping[str, str]) -> Iterator[Result | None]:
    if has_gpus := has_driver():
        yield _check_gpus()
    if ports := fabric.find_ports():
        up = sum(port.is_up() for port in ports)
        yield Result("fabric", "ok", f"{up} of {counted(len(ports), 'port')} up")
    yield _check_plugin(environment, has_gpus)
