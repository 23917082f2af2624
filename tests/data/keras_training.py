"""Two epochs of ``fit`` on ten batches of four samples, in whichever Keras is on the path."""

import sys

import keras
import tensorflow as tf

dataset = tf.data.Dataset.from_tensor_slices((tf.ones((40, 5)), tf.ones((40, 1)))).batch(4)
if sys.argv[1] == "stream":
    dataset = dataset.filter(lambda *_: True)  # Which hides its length.
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(dataset, epochs=2, verbose=0)
print("Keras", keras.__version__)
