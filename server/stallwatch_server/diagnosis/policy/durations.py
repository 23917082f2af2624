"""Names the lengths of time that a verdict depends on."""

# Pauses.
QUIET_S = 2.0
"""A shorter pause is not worth explaining."""
NOTICE_S = 10.0
"""A stall that is not proven is shown after this."""
REST_S = 5.0
"""Work comes in bursts, and a rest this short between two is not idleness."""
MARGIN = 2.0
"""How many times longer than any before a pause may be."""
SPINS_AFTER_STEPS = 100
"""Code that every step runs, and that now takes as long as this many steps, is stuck."""
DEADLINE_SHARES = (0.75, 0.95)
"""How much of the framework's timeout passes before a page: as a rule, and at most."""
QUEUED_STALLS = 5
"""How many times ``stall_after`` a GPU may take over the work that was queued on it."""
TIMED_OUT_SHARE = 0.9
"""A rank that is ended after this much of the framework's timeout has run into it."""
LONGEST_NAP_STALLS = 10
"""A first sleep of up to this many times ``stall_after`` is waited out."""
ENDLESS_NAP_S = 1800.0
"""A sleep this long is no part of start-up."""
IMPORTS_TAKE_S = 60.0
TEARDOWN_S = 45.0
"""For how long a busy core counts as work once the interpreter has shut down."""
ITERATOR_CLOSES_S = 70.0
"""tf.data's autotuner can miss the call to stop, and then sleeps out its period of up to 60 s."""
RUNS_OUT_SOON_S = 120.0
"""A leak that will exhaust its resource within this is not given the time that work gets."""
QUEUE_LASTS_S = 60.0
QUEUE_LASTS_STEPS = 100
"""For the longer of these, a rank may live on what a dead thread has left in its queue."""
STARVED_S = 0.3
COSTLY_FOR_S = 24.0
"""For how long a straggler must have cost too much before it pages."""
SLOWED_BY, SLOWED_FOR_S = 1.25, 60.0
"""Steps that are this much longer than before, for this long, are worth a notice."""

# Hardware.
FROZEN_S = 8.0
"""A GPU or its driver that does nothing for this long, while ranks wait for it, is frozen."""
ERROR_STOPS_S = 10.0
ERROR_ENDS_S = 30.0
"""An error of a GPU or a port is a cause if a rank stands still, or ends, within this."""
RETRIES_TAKE_S = 120.0
"""NCCL may retry for this long over a dead link before it raises an error."""

# How long observations take.
SETTLED_S = 1.0
"""A ledger that has stood still for this long can prove something."""
ELASTIC_SETTLED_S = 3.0
SYNC_S = 0.3
FIRST_STACKS_S = 3.0
FIRST_LOOK_S = 8.0
"""A quiet rank's first observation arrives within this."""
SEEN_AFTER_S = 5.0
"""A rank has been quiet for at most this long when its observation begins."""
LOOK_S = 2.0
NAP_UNSEEN_S = 3.0
NATIVE_STACKS_TAKE_S = 6.0

# Exits and silent nodes.
SAME_MOMENT_S = 0.1
EXITS_OVERLAP_S = 0.2
NODES_DIFFER_BY_S = 0.3
NEWS_TRAVELS_S = 2.0
"""Within this, every node that is alive has reported what a failure did to its ranks."""
LAST_REPORTS_S = 4.0
STOPPING_TAKES_S = 30.0
CANCELLING_TAKES_S = 60.0
WENT_ON_AFTER_S = 5.0
"""A job that advances this long after a node fell silent has lost only that node's sidecar."""
UNWITNESSED_STALLS = 5
"""How many times ``stall_after`` to wait where the server has heard no other job either."""

# Recovery.
ACT_AFTER_STALLS = 5
STACKS_AWAITED_S = 8.0
