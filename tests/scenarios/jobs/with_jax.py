"""Data-parallel JAX with optax, on CPU processes. The first argument names its fault."""

import os
import queue
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

process, processes = int(os.environ["PROCESS"]), int(os.environ["PROCESSES"])
FAULT = sys.argv[1] if process == int(os.environ["CULPRIT"]) else None
MOMENT = int(os.environ["MOMENT"])
READS_LOSS = "unread" not in sys.argv

if FAULT == "never_joins":
    threading.Event().wait()  # <- before
address = f"127.0.0.1:{os.environ['PORT']}"
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(
    address,
    processes,
    process,
    coordinator_bind_address=address,
    cluster_detection_method="deactivate",
)
mesh = Mesh(np.array(jax.devices()), ("data",))
random, optimizer = np.random.default_rng(process), optax.adam(1e-3)


def spread(array, *axes):
    sharding = NamedSharding(mesh, PartitionSpec(*axes))
    return jax.make_array_from_process_local_data(sharding, array.astype("float32"))


def loss_of(weights, batch):
    return jnp.mean((batch @ weights - batch) ** 2)


@jax.jit
def train_step(weights, state, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


@jax.jit
def largest(batch):
    return batch.max()


def shard():
    for number in range(20 - 3 * (FAULT == "short_shard")):
        if FAULT == "stuck_input" and number == MOMENT:
            queue.Queue().get()  # <- input
        time.sleep(0.05)
        yield spread(random.normal(size=(8, 64)), "data")


def save(weights):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(os.path.join(os.environ["OUT"], "saved"), {"w": weights})  # <- save


weights = spread(np.zeros((64, 64)))
state = jax.jit(optimizer.init)(weights)
for epoch in range(2):
    for step, batch in enumerate(shard()):  # <- loop
        if FAULT == "other_program" and step == MOMENT:
            print(float(largest(batch)))  # <- other
        weights, state, loss = train_step(weights, state, batch)
        if READS_LOSS:
            loss = float(loss)
        if FAULT == "aborts" and step == MOMENT:
            os.abort()
        if FAULT == "gathers_alone" and step == MOMENT:
            multihost_utils.process_allgather(np.float32(loss))  # <- gather
        if step == MOMENT and not epoch and (sys.argv[1] == "healthy" or FAULT == "saves_alone"):
            save(weights)
    multihost_utils.sync_global_devices(f"epoch {epoch}")
