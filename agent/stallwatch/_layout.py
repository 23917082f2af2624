"""Where things lie in a record, for its writer and its reader.

Counters are aligned 8-byte words, each changed by one store, and stores are ordered so that
every state in between is true: an operation is submitted before it is waited for. So the hot
path needs no lock. Only the facts, which are rewritten, have a sequence lock.
"""

WORD = 8
MAGIC_NUMBER = int.from_bytes(b"stallw\x00\x01", "big")
"""Its last byte is the version of this layout."""

# The header, in words.
MAGIC = 0
FACTS_SEQUENCE = 1
FACTS_LENGTH = 2
DEFINITIONS_LENGTH = 3
CELLS_USED = 4
NAMES_USED = 5
SLOTS_USED = 6
EXPLICIT_STEPS = 7
OPTIMIZER_STEPS = 8
OUTPUT_STEPS = 9
CHECKPOINT_NS = 10
END_ORDER = 11
"""Written by the sidecar, into the record that ``run`` keeps for its command."""
END_STATUS = 12
END_AGREED = 13
"""Set by ``run`` once it has saved the evidence."""
PHASE_LENGTH = 15
PHASE = 16
PHASE_BYTES = 128

FACTS = 32
FACTS_BYTES = 7936
HEAD_BYTES = FACTS * WORD + FACTS_BYTES
"""All that a process reserves until it communicates or reads data."""

# One slot for each thread that communicates. The first is the main thread's.
SLOTS = HEAD_BYTES // WORD
SLOT_COUNT = 64
SLOT_WORDS = 16
SLOT_TARGET = 0
"""What it waits for, or 0: a call's or a name's cell, below its number."""
SLOT_WAITED_NS = 1
SLOT_THREAD = 2
SLOT_MORE = 3
"""How many more targets follow; negated where any one of them is enough."""
SLOT_TARGETS = 4
MORE_TARGETS = SLOT_WORDS - SLOT_TARGETS
CELL_BITS = 20

# Cells are counters that a definition points to.
CELLS = SLOTS + SLOT_COUNT * SLOT_WORDS
CELL_COUNT = 32768
CALL_SUBMITTED = 0
CALL_COMPLETED = 1
"""Kept only for calls that return before they complete."""
CALL_WORDS = 2
GROUP_DOUBTED = 0
GROUP_TURNS = 1
"""Where operations pair by name: the length of the ring, in which a burst is one entry."""
GROUP_RING = 2
RING_LENGTH = 32

# Tensor names.
NAMES = CELLS + CELL_COUNT
NAME_COUNT = 4096
NAME_WORDS = 24
NAME_SUBMITTED = 0
NAME_COMPLETED = 1
NAME_CALL = 2
NAME_STAMP = 3
NAME_TEXT = 4
NAME_BYTES = (NAME_WORDS - NAME_TEXT) * WORD

# Lines of JSON that are only ever appended.
DEFINITIONS = NAMES + NAME_COUNT * NAME_WORDS
DEFINITIONS_BYTES = 2 * 1024 * 1024

TOTAL_BYTES = DEFINITIONS * WORD + DEFINITIONS_BYTES

MAX_GROUPS = 1024
MAX_CALLS = 8192
TAG_FOLD = 251
"""Tags are counted modulo this, since some jobs use a new one for every message."""

RECORD_SUFFIX = ".record"
FAILURE_SUFFIX = ".failed"
END_ACTIONS = ("", "kill", "restart", "requeue", "finish")
