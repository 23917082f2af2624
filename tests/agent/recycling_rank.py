"""Makes random operations in a record with tiny tables, and checks what a reader gets of them."""

import random
import sys
import threading
from collections import Counter

from stallwatch import _layout, _names, _recycling, _waits, _world
from stallwatch._groups import Group
from stallwatch._paths import path_of
from stallwatch._record import record
from stallwatch_agent.records.ledger import read_ledger
from stallwatch_agent.records.reader import RecordReader

_recycling._LIMITS.update(group=8, call=64)
record.publish(sys.argv[2])
world, reader = _world.joined("mpi4py", 0, 2), RecordReader(record.path)
chance = random.Random(int(sys.argv[1]))
groups = [Group(world, str(n), "group" if n else "world", "order", [0, 1]) for n in range(20)]
by_name = Group(world, "names", "world", "name", [0, 1])
made, failures = Counter(), []
sys.setswitchinterval(1e-5)


def site(number):
    code = compile("path_of(frame())", f"file{number}.py", "eval")
    return eval(code, {"path_of": path_of, "frame": sys._getframe})


def operate(chance, groups):
    group = chance.choice(groups)
    needs = chance.choice(["all", "send", "recv"])
    peer, tag = (None, None) if needs == "all" else (1, chance.randrange(5))
    call = group.call(site(chance.randrange(300)), needs, needs, peer, tag)
    call.submit()
    call.complete()
    made[f"mpi4py:{group.key}", needs, tag] += 1


def keep_operating(chance, groups):
    try:
        for _ in range(1500):
            operate(chance, groups)
    except Exception as error:
        failures.append(error)


def ledger():
    assert reader.refresh()
    return read_ledger(reader, lambda _: True)


awaited = groups[19].call(site(1000), "Barrier", "all", blocking=True)
_waits.begin(awaited.submit())
made["mpi4py:19", "all", None] += 1
ledger()  # Until a first read has succeeded, a record in revision is not ready.
threads = [
    threading.Thread(target=keep_operating, args=(random.Random(chance.random()), groups[n:18:2]))
    for n in range(2)
]
for thread in threads:
    thread.start()
counted = 0
while any(thread.is_alive() for thread in threads):
    seen = ledger()
    assert seen.calls[seen.threads[0].waits[0].call].site.where == "file1000.py:1"
    assert reader.operations() >= counted
    counted = reader.operations()
assert not failures, failures

for group in groups[:18]:  # Each comes back with its counts.
    operate(chance, [group])
    seen = ledger()
    key = f"mpi4py:{group.key}"
    (index,) = [n for n, each in enumerate(seen.groups) if each.key == key]
    assert seen.groups[index].exact
    assert seen.groups[index].submitted == made[key, "all", None]
    messages = Counter()
    for call in seen.calls:
        if call.group == index and call.needs != "all":
            messages[key, call.needs, call.tag] += call.submitted
    assert messages == {kind: n for kind, n in made.items() if kind[0] == key and kind[1] != "all"}
assert seen.lacks_groups
assert reader.operations() == made.total()
assert reader.word(_layout.CELLS_USED) < 1000

call = by_name.call(site(0), "allreduce", "all")
for _ in range(3):
    for name in range(_layout.NAME_COUNT + 500):
        _names.complete(call, _names.submit(call, "allreduce", str(name)))
last = {each.submitted for each in ledger().tensors if str(name) in each.names}
assert last == {3}, last
assert not record.facts.get("blind")
