import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import tensorflow as tf
from gates import case, run_cases

pair = hvd.ProcessSet([0])
hvd.init(process_sets=[pair])
rank = hvd.rank()
ones = tf.ones(2)


def new_model():
    return tf.keras.Sequential([tf.keras.layers.Dense(1, input_shape=(2,), name="only")])


def batches(count):
    return tf.data.Dataset.from_tensors((tf.ones((1, 2)), tf.ones((1, 1)))).repeat(count)


def compiled(steps_per_execution=1, **options):
    model = new_model()
    optimizer = hvd_keras.DistributedOptimizer(tf.keras.optimizers.legacy.SGD(), **options)
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    return model


@case
def eager(hold):
    hold()
    assert hvd.allreduce(ones, op=hvd.Sum, name="ignored").numpy().tolist() == [2, 2]


@case
def eager_grouped(hold):
    hold()
    hvd.grouped_allreduce([ones, ones])


@case
def eager_broadcast(hold):
    hold()
    assert hvd.broadcast_object(rank, root_rank=1) == 1


@case
def eager_after_a_process_set(hold):
    if rank == 0:
        hvd.allreduce(ones, process_set=pair)
    hold()
    hvd.allgather(ones)


@case
def function(hold):
    total = tf.function(lambda: hvd.allreduce(ones, op=hvd.Sum, name="total"))
    hold()
    assert total().numpy().tolist() == [2, 2]


@case
def nested_function(hold):
    inner = tf.function(lambda x: (hvd.allgather(x, name="used"), hvd.allgather(x, name="unused")))
    outer = tf.function(lambda x: inner(x)[0])
    hold()
    outer(ones)


@case
def condition(hold):
    @tf.function
    def sometimes(is_wanted):
        return hvd.allgather(ones, name="maybe") if is_wanted else ones

    hold()
    sometimes(tf.constant(True))


@case
def gradient_tape(hold):
    model, optimizer = new_model(), tf.keras.optimizers.SGD()

    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.ones((1, 2))))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))

    hold()
    for _ in range(3):
        train_step()


@case
def keras_fit(hold):
    model = compiled()
    callbacks = [
        hvd_keras.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd_keras.callbacks.MetricAverageCallback(),
    ]
    # Of a length that Keras learns only by running out.
    data = batches(5).filter(lambda *_: True)
    hold()
    model.fit(data, callbacks=callbacks, verbose=0)


@case
def keras_accumulates(hold):
    model = compiled(backward_passes_per_step=2)
    hold()
    model.fit(batches(4), verbose=0)


@case
def keras_loops(hold):
    model = compiled(steps_per_execution=2)
    hold()
    model.fit(batches(4), verbose=0)


@case
def join(hold):
    if rank == 1:
        hold()
        for _ in range(3):
            hvd.allreduce(ones)
    hvd.join()


run_cases(rank)
