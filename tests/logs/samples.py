"""Logs in the wordings of releases and backends that cannot run here."""

import io

from stallwatch_agent.logs.dumps import read_dumps
from stallwatch_agent.logs.reader import read_log
from stallwatch_server.diagnosis.logs import explain_dumps, explain_log

GRADIENTS = "allreduce.fc.bias, allreduce.fc.weight"
LOSS = "allreduce.loss"
NOISE = "epoch 3 step 1200 loss 0.4312 lr 0.0010 images/s 5123.4 memory 11.2 GiB\n"


def preamble(minute=0):
    return (
        f"[2024-03-01 {10 + minute // 60}:{minute % 60:02}:07. 41210: W "
        "horovod/common/stall_inspector.cc:107] One or more tensors were submitted to be reduced, "
        "gathered or broadcasted by subset of ranks and are waiting for remainder of ranks for "
        "more than 60 seconds. This may indicate that ... will cause deadlock. "
    )


def warning(entries, minute=0, heading="Missing ranks:"):
    lines = [preamble(minute), heading, *(f"{rank}: [{names}]" for rank, names in entries.items())]
    return "\n".join(lines) + "\n"


def watchdog(rank, sequence=90, operation="ALLREDUCE", size=4096, group=0, local=None):
    head = f"[rank{rank}]:[E301 10:00:07.1 ProcessGroupNCCL.cpp:632] "
    local = rank if local is None else local
    return (
        f"{head}[Rank {local}] Watchdog caught collective operation timeout: "
        f"WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={size}, NumelOut={size}, "
        "Timeout(ms)=600000) ran for 600031 milliseconds before timing out.\n"
        f"{head}[PG ID {group} PG GUID {group}(default_pg) Rank {local}]  failure detected by "
        f"watchdog at work sequence id: {sequence} PG status: last enqueued work: {sequence + 2}, "
        f"last completed work: {sequence - 1}\n"
    )


def dump_signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E301 10:00:08.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) "
        f"Rank {rank}] Received a dump signal due to a collective timeout from  rank 0 and we will "
        f"try our best to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed "
        f"NCCL work: {completed}.This is most likely caused by ...\n"
    )


GLOO_TIMEOUT = (
    "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 30000ms for recv "
    "operation to complete"
)
GLOO_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [::1]:4"


def traceback(rank, line, function, error=GLOO_TIMEOUT):
    module = "autograd/__init__" if function == "backward" else "distributed/distributed_c10d"
    lines = [
        "Traceback (most recent call last):",
        f'  File "/home/me/train.py", line {line}, in main',
        "    step()",
        f'  File "/env/lib/python3.11/site-packages/torch/{module}.py", line 9, in {function}',
        "    work.wait()",
        error,
    ]
    return "".join(f"[rank{rank}]: {text}\n" for text in lines)


TASK = "/job:jax_worker/replica:0/task:{}\n"


def jax_barrier(name, tasks, arrived=None):
    head = "jax.errors.JaxRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. "
    if arrived is None:
        return f"{head}Barrier_id: {name}. Timed out task names:\n{tasks}"
    return (
        f"{head}Id: {name}. This usually happens because ...\n"
        f"# of tasks that reached the barrier: {arrived}.\n"
        f"The first task at the barrier: {TASK.format(0).strip()}. Some timed out task names:\n"
        f"{tasks}\nRPC: /xla.coordination.CoordinationService/Barrier\n"
    )


UNEVEN = {0: LOSS, 1: LOSS, 2: GRADIENTS, 3: LOSS}
RANK_2_AT_FAULT = {
    "ready": f"{preamble()}Stalled ops: fc.bias [ready ranks: 3, 0, 1], fc.weight "
    "[ready ranks: 0, 1, 3], loss [ready ranks: 2]\n",
    "missing": f"{preamble()}\nStalled ops:\nfc.weight [missing ranks: 2]\n"
    "loss [missing ranks: 0, 1, 3]\n",
    "missing as records": f"{preamble()}\nStalled ops:fc.weight [missing ranks: 2]\n"
    "[2019-03-01 10:00:07.5: W horovod/common/operations.cc:588] loss [missing ranks: 0, 1, 3]\n",
    "stalled ranks": warning(UNEVEN, heading="Stalled ranks:"),
    "missing ranks": warning({0: LOSS, 1: LOSS, 3: LOSS}) + warning(UNEVEN, minute=1),
    "gloo": traceback(0, 18, "backward", GLOO_CLOSED)
    + traceback(1, 18, "backward")
    + traceback(2, 25, "barrier")
    + traceback(3, 18, "backward"),
    "no heading": "allreduce.loss [missing ranks: 2]\nallreduce.top1 [missing ranks: 2]\n",
    "no heading, by rank": "".join(f"{rank}: [{names}]\n" for rank, names in UNEVEN.items()),
    "sizes": watchdog(0) + watchdog(2, size=7) + watchdog(3),
    "jax": jax_barrier("save_7::0", "2\n", arrived="3/4"),
    "jax with task names": jax_barrier("PjRT_Client_Connect", TASK.format(2)),
    "nccl": watchdog(0) + watchdog(1) + dump_signal(2, 89, 89) + watchdog(3),
}


def explained(log, world_size=None):
    data = log.encode() if isinstance(log, str) else log
    return explain_log(read_log(io.BytesIO(data)), world_size)


def explained_dumps(folder):
    return explain_dumps(read_dumps(folder))


def verdict(log, world_size=None):
    return explained(log, world_size).verdict


def blamed(log, world_size=None):
    finding = verdict(log, world_size)
    return finding.kind, finding.ranks
