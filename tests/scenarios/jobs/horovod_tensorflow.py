"""Horovod with TensorFlow 2. Data comes from generators, so no length predicts anything."""

import hashlib
import os
import sys
import time

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import tensorflow as tf

hvd.init()
is_culprit, moment = hvd.rank() == int(os.environ["CULPRIT"]), int(os.environ["MOMENT"])
layers = [tf.keras.layers.Dense(2, name=f"layer{index}") for index in range(2)]
model = tf.keras.Sequential([tf.keras.Input((2,)), *layers])
optimizer = tf.keras.optimizers.legacy.SGD(0.001)


def shard(count):
    def batches():
        for _ in range(count):
            yield [[1.0, 2.0]], [[0.0, 1.0]]

    return tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec((1, 2)),) * 2)


@tf.function
def train_step(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(inputs) - targets))
    variables = model.trainable_variables
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, variables)
    optimizer.apply_gradients(zip(gradients, variables))
    return loss


def tape_with_fewer_batches():
    for _ in range(2):
        for inputs, targets in shard(moment + 3 - is_culprit):
            loss = train_step(inputs, targets)
        print(hvd.allreduce(loss))


def step_with_an_expert():
    """The branch is Python's, so ranks that take it trace another graph."""
    expert = tf.keras.layers.Dense(2, name="expert")
    expert.build((1, 2))

    @tf.function
    def step(inputs, targets, uses_expert):
        with tf.GradientTape() as tape:
            outputs = expert(model(inputs)) if uses_expert else model(inputs)
            loss = tf.reduce_mean(tf.square(outputs - targets))
        variables = model.trainable_variables + expert.trainable_variables * uses_expert
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, variables)
        optimizer.apply_gradients(zip(gradients, variables))

    for index, (inputs, targets) in enumerate(shard(moment + 5)):
        step(inputs, targets, is_culprit and index == moment)


def long_steps_that_one_rank_enters_late():
    def work(seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            hashlib.pbkdf2_hmac("sha256", b"", b"", 2_000)

    @tf.function
    def step(inputs, targets, seconds):
        with tf.control_dependencies([tf.numpy_function(work, [seconds], [])]):
            return train_step(tf.identity(inputs), targets)

    inputs = targets = tf.ones((1, 2))
    for index in range(4):
        pause = 6.0 * is_culprit
        work(pause * (index == 2))
        step(inputs, targets, tf.constant(pause * (index >= 2)))


def keras_with_fewer_batches():
    model.compile(hvd_keras.DistributedOptimizer(optimizer), "mse")
    callbacks = [
        hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd_keras.callbacks.MetricAverageCallback(),
    ]
    model.fit(shard(moment + 3 - is_culprit), epochs=2, callbacks=callbacks, verbose=0)


hvd.broadcast_variables(model.variables, root_rank=0)
globals()[sys.argv[1]]()
