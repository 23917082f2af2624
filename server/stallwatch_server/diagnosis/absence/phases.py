"""Recognising what a rank is busy with, from the probe's word or from its stacks."""

import re
from functools import lru_cache
from typing import NamedTuple

from stallwatch_agent.wire.process import Process
from stallwatch_server.diagnosis.absence.cause import Suspect
from stallwatch_server.diagnosis.absence.input_stall import waits_for_data
from stallwatch_server.diagnosis.absence.stacks import all_calls, main_thread


class Phase(NamedTuple):
    doing: str
    advice: str
    long: bool = True
    """It can look idle for minutes and be healthy: the work is the disk's or another host's."""


CHECKPOINT = Phase(
    "saving or loading a checkpoint",
    "If that is too slow, use a local disk, or save in the background or in shards.",
)
STARTUP = Phase(
    "starting up",
    "If that is too slow, do the work at this line once, ahead of the job, and cache the result.",
)
_COMPILING = Phase(
    "compiling", "If that is too slow, keep the compiler's cache, and keep input shapes fixed."
)
_DOWNLOADING = Phase("downloading", "If that is too slow, fetch the files ahead of the job.")
_EVALUATING = Phase(
    "evaluating", "If that is too slow, share the evaluation among the ranks.", long=False
)
_PREPARING = Phase("preparing data", STARTUP.advice, long=False)

# Each is searched in lines of "library file:function", innermost first.
_SIGNS = [
    (phase, re.compile(pattern, re.IGNORECASE))
    for phase, pattern in (
        (
            _COMPILING,
            r"^torch/(_inductor/(compile_fx|codecache|async_compile)|_dynamo/convert_frame"
            r"|utils/cpp_extension|jit/_trace)|^triton/compiler/|^numba/core/compiler"
            r"|^jax/_src/compiler|:func_graph_from_py_func$|:_*(re)?compile(?!_bytecode|_wrapper)(_\w+)?$",
        ),
        (
            _DOWNLOADING,
            r"^(huggingface_hub/file_download|s3transfer/|torch/hub)|:urlretrieve$|:\w*download",
        ),
        (
            CHECKPOINT,
            r"^torch/(serialization|distributed/checkpoint/)|^(safetensors|orbax)/|keras/.*saving/"
            r"|^tensorflow/python/(checkpoint|saved_model)/|^(?!torch/)[^:]*:\w*(checkpoint|ckpt)"
            r"|:_*(save|load|from)_(model|weights|state|pretrained)",
        ),
        (_EVALUATING, r":(\w*_)?(eval|evaluat(e|ion)|validat(e|ion)|predict)(_\w+)?$"),
        (_PREPARING, r":(\w*_)?(preprocess|prepare|tokeni[sz]e)|^datasets/(arrow_dataset|builder)"),
    )
]
_TRAINING = re.compile(r"(train(ing)?|fit|step|epoch|forward|backward|batch)([\W_\d]|$)", re.I)
_IMPORTING = "<frozen importlib."
_NETWORK = re.compile(r"^(http/client|ssl|socket|urllib3/\w+)\.py:(read|recv)", re.MULTILINE)


def recognise_phase(suspect: Suspect) -> Phase | None:
    report, process = suspect.report, suspect.process
    if report.phase and not _TRAINING.match(report.phase):
        named = _from_calls(f":{report.phase}")
        if named in (CHECKPOINT, _COMPILING, _DOWNLOADING):
            return named
        return Phase(f'in the phase "{report.phase}"', "If that is too slow, start at this line.")

    main = main_thread(process)
    if main.blocker is not None and main.blocker.kind == "flush":
        return CHECKPOINT
    calls = all_calls(main)
    phase = _from_calls(calls)
    for thread in process.threads:
        if phase is None and thread.working:
            phase = _from_calls(all_calls(thread))
    if phase is None and suspect.working and process.transferred and _NETWORK.search(calls):
        phase = _DOWNLOADING
    if is_starting(suspect):
        return phase._replace(long=True) if phase else STARTUP
    return phase


def is_starting(suspect: Suspect) -> bool:
    """A program that counts no steps at all cannot be said to be before its first."""
    report = suspect.report
    # A loader counts a step when it begins, and the others when it ends.
    is_first = report.step_source == "loader" and report.steps == 1 and not waits_for_data(suspect)
    if (report.steps and not is_first) or suspect.script_ended:
        return False
    if is_first or report.framework or (report.world_size > 1 and report.stage != "running"):
        return True
    return is_importing(suspect.process)


def is_importing(process: Process) -> bool:
    return _IMPORTING in all_calls(main_thread(process))


@lru_cache(maxsize=1024)
def _from_calls(calls: str) -> Phase | None:
    for call in calls.splitlines():
        for phase, sign in _SIGNS:
            if sign.search(call):
                return phase
    return None
