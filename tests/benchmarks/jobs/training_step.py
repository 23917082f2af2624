"""Takes one training step, of a model with 60 gradient tensors, whenever it is asked to."""

import os
import socket
import sys
import time

import numpy

LAYERS, WIDTH = 30, 16


def torch_step(kind):
    import torch

    model = torch.nn.Sequential(*[torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    if kind == "horovod.torch":
        import horovod.torch as hvd

        hvd.init()
        optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
    else:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    batch = torch.ones(8, WIDTH)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def tensorflow_step():
    import horovod.tensorflow as hvd
    import tensorflow as tf

    hvd.init()
    model = tf.keras.Sequential([tf.keras.layers.Dense(WIDTH) for _ in range(LAYERS)])
    optimizer, batch = tf.keras.optimizers.legacy.SGD(0.001), tf.ones((8, WIDTH))

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(batch)))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))  # noqa: B905

    return step


def mpi_step():
    from mpi4py import MPI

    gradients = [numpy.ones((WIDTH, WIDTH)) for _ in range(2 * LAYERS)]

    def step():
        for gradient in gradients:
            MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, gradient, MPI.MAX)

    return step


def compute_until(deadline):
    """Fills the step up, and leaves the caches as cold as a large model would."""
    while time.perf_counter() < deadline:
        numpy.add(ballast, 1, out=ballast)


ballast = numpy.zeros(2**19)
make_step = {"mpi4py": mpi_step, "horovod.tensorflow": tensorflow_step}.get(sys.argv[1])
step = make_step() if make_step else torch_step(sys.argv[1])
for _ in range(10):
    step()
with socket.create_connection(("127.0.0.1", int(os.environ["PORT"]))) as connection:
    for line in connection.makefile():
        compute_until(time.perf_counter() + float(line))
        began = time.perf_counter()
        step()
        connection.sendall(f"{time.perf_counter() - began}\n".encode())
