"""Athena: Horovod with TensorFlow 2, and a loader whose threads outlive their epoch and spin."""

import os
import threading
import time

import horovod.tensorflow as hvd
import tensorflow as tf

hvd.init()
weights = tf.Variable([1.0, 1.0])
epoch_over = threading.Event()


def enqueue():
    epoch_over.wait()
    any(epoch_over is None for _ in iter(int, 1))  # <- spin


def batches():
    for _ in range(40 + int(os.environ["MOMENT"])):
        for _ in range(5):
            time.sleep(0.002)
        yield [1.0, 2.0]


@tf.function
def train_step(batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(weights * batch)
    weights.assign_sub(hvd.DistributedGradientTape(tape).gradient(loss, [weights])[0])


if hvd.rank() == int(os.environ["CULPRIT"]):
    for _ in range(12):
        threading.Thread(target=enqueue, name="loader", daemon=True).start()
dataset = tf.data.Dataset.from_generator(batches, tf.float32, [2])
for _ in range(100):
    for batch in dataset:
        train_step(batch)
    epoch_over.set()
