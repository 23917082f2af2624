"""Horovod with TensorFlow, where one rank has a shorter data set: in ``fit``, or in a loop."""

import os
import sys

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import tensorflow as tf

hvd.init()
missing = int(os.environ["MOMENT"]) * (hvd.rank() == int(os.environ["CULPRIT"]))
dataset = tf.data.Dataset.range(4 * (500_000 - missing)).batch(4)
dataset = dataset.map(lambda rows: (tf.cast(rows[:, None] % 7 + hvd.rank(), tf.float32),) * 2)
model = tf.keras.Sequential([tf.keras.layers.Dense(1)])
optimizer = tf.keras.optimizers.legacy.SGD(0.001)


@tf.function
def train(inputs, targets):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(inputs) - targets))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    for gradient, variable in zip(gradients, model.trainable_variables):
        variable.assign_sub(0.001 * gradient)


if sys.argv[1] == "fit":
    model.compile(hvd_keras.DistributedOptimizer(optimizer), "mse")
    model.fit(dataset, epochs=2, verbose=0)  # <- fit
else:
    for inputs, targets in dataset:  # <- loop
        train(inputs, targets)
