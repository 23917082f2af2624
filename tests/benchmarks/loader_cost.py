"""What watching adds to each batch, and to memory as the data set grows."""

import sys
import tempfile
import time
import tracemalloc

TARGET_US = 10
ROUNDS = 9


def join_a_world():
    """So that each batch also pays for counting the collectives in it."""
    from stallwatch import _world
    from stallwatch._groups import Group
    from stallwatch._paths import path_of

    group = Group(_world.joined("mpi4py", 0, 2), "world", "world", "order", [0, 1])
    return group.call(path_of(sys._getframe()), "allreduce", "all").submit


def microseconds(make_batches, each_batch):
    began, count = time.thread_time(), 0
    for _ in make_batches():
        each_batch()
        count += 1
    return (time.thread_time() - began) / count * 1e6


def compare():
    """Watched and bare rounds alternate in one process, so that they meet the same noise."""
    import torch
    from torch.utils.data import DataLoader, dataloader

    import stallwatch
    from stallwatch._hooks import torch_data
    from stallwatch._record import record

    owners = {"__iter__": DataLoader, "__next__": dataloader._BaseDataLoaderIter}
    owners["_next_index"] = dataloader._BaseDataLoaderIter
    methods = {False: {name: getattr(owner, name) for name, owner in owners.items()}}
    torch_data.install(dataloader)
    methods[True] = {name: getattr(owner, name) for name, owner in owners.items()}

    def watch(is_on):
        stallwatch._watched = is_on
        for name, owner in owners.items():
            setattr(owner, name, methods[is_on][name])

    def loader(batch, batches=5000):
        return DataLoader(range(32 * batches), batch_size=32, collate_fn=lambda _: batch)

    def steps():
        for _ in range(20_000):
            yield stallwatch.step(samples=32, tokens=4096)

    def held_bytes(batches):
        tracemalloc.start()
        iterator = iter(loader(pair, batches))
        for _ in range(batches):
            next(iterator)
        snapshot = tracemalloc.take_snapshot()
        tracemalloc.stop()
        own = snapshot.filter_traces([tracemalloc.Filter(True, "*/stallwatch/*")])
        return sum(trace.size for trace in own.traces)

    pair = torch.zeros(32, 3, 8, 8), torch.zeros(32)
    nested = {"inputs": {"ids": pair[0], "mask": pair[0]}, "labels": pair[1], "id": 7}
    cases = {
        "DataLoader, (x, y)": lambda: loader(pair),
        "DataLoader, nested dict": lambda: loader(nested),
        "track, (x, y)": lambda: stallwatch.track([pair] * 20_000),
        "step": steps,
    }
    with tempfile.TemporaryDirectory() as folder:
        record.publish(folder)
        submit, times = join_a_world(), {}
        for name, make_batches in cases.items():
            rounds = {False: [], True: []}
            for is_on in (False, True) * ROUNDS:
                watch(is_on)
                rounds[is_on].append(microseconds(make_batches, submit))
            times[name] = min(rounds[False]), min(rounds[True])
        held = [held_bytes(batches) for batches in (100, 1000, 50_000)][1:]
        assert not record.facts.get("notes"), record.facts["notes"]
    return times, held


def main():
    times, (small, large) = compare()
    print(f"{'per batch':<26}{'bare':>10}{'watched':>10}{'added':>10}   target {TARGET_US} µs")
    for name, (bare, watched) in times.items():
        print(f"{name:<26}{bare:>7.1f} µs{watched:>7.1f} µs{watched - bare:>7.1f} µs")
    print(f"memory held: {small:,} bytes after 1,000 batches, {large:,} after 50,000")


if __name__ == "__main__":
    main()
