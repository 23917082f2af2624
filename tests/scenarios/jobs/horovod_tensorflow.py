"""Horovod with TensorFlow 2. Data comes from generators, so no length predicts anything."""

import os
import sys

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import tensorflow as tf

hvd.init()
is_culprit, moment = hvd.rank() == int(os.environ["CULPRIT"]), int(os.environ["MOMENT"])
layers = [tf.keras.layers.Dense(2, name=f"layer{index}") for index in range(8)]
model = tf.keras.Sequential([tf.keras.Input((2,)), *layers])
expert = tf.Variable(1.0, name="expert")
optimizer = tf.keras.optimizers.legacy.SGD(0.001)


def shard(count):
    def batches():
        for _ in range(count):
            yield [[1.0, 2.0]], [[0.0, 1.0]]

    return tf.data.Dataset.from_generator(batches, output_signature=(tf.TensorSpec((1, 2)),) * 2)


def multiply_for(seconds):
    """Work for TensorFlow's own threads, as a long step is."""
    until = tf.timestamp() + seconds
    product = tf.eye(300)
    while tf.timestamp() < until:
        product = product @ product
    return product[0, 0]


@tf.function
def train_step(inputs, targets, uses_expert=False, work_s=None):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(inputs) - targets))
        if uses_expert:
            loss *= expert
        if work_s is not None:
            loss *= tf.stop_gradient(multiply_for(work_s))
    variables = model.trainable_variables + [expert] * uses_expert
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, variables)
    optimizer.apply_gradients(zip(gradients, variables))
    return loss


def tape_with_fewer_batches():
    for _ in range(2):
        for inputs, targets in shard(moment + 3 - is_culprit):
            loss = train_step(inputs, targets)
        print(hvd.allreduce(loss))


def keras_with_fewer_batches():
    model.compile(hvd_keras.DistributedOptimizer(optimizer), "mse")
    callbacks = [
        hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd_keras.callbacks.MetricAverageCallback(),
    ]
    model.fit(shard(moment + 3 - is_culprit), epochs=2, callbacks=callbacks, verbose=0)


def branch():
    for index, (inputs, targets) in enumerate(shard(moment + 3)):
        train_step(inputs, targets, uses_expert=is_culprit and index == moment)


def long_steps():
    for seconds, (inputs, targets) in zip([0, 0, 6 * is_culprit, 0, 6], shard(5)):
        train_step(inputs, targets, work_s=tf.constant(seconds, tf.float64))


hvd.broadcast_variables(model.variables, root_rank=0)
globals()[sys.argv[1]]()
