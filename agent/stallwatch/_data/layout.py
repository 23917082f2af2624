"""The layout of a meter's cells, for their writer and their reader.

A meter times something that repeats: a loop's batches, or steps. Its totals and passes are blocks
of doubles, each written whole between two equal stamps, so that a reader can tell a torn one.
"""

TOTALS_WORDS = 12 + 2
"""The sidecar's ``records.meters.Totals`` names them."""
SUMS = 6
"""The first of the totals, which a pass keeps from its start and from its end."""
PASS_WORDS = 6 + 2 * SUMS + 2
"""The epoch; the length plus one, or 0; whether that is trusted; whether the pass began inside
PyTorch's ``Join``; a checksum of its shuffle; its state; and the sums."""
PASSES_KEPT = 5
"""The first, and a ring of the latest."""
OPEN, LEFT, EXHAUSTED, READ_AHEAD = range(4)
"""In the last, a helper thread has come to the end, and the loop that it serves may not have."""

# After the totals, a loader has its passes and then its fingerprints.
PASSES = TOTALS_WORDS
FINGERPRINTS = PASSES + PASSES_KEPT * PASS_WORDS
BATCH_FINGERPRINTS = 4
ROW_FINGERPRINTS = 12
LOADER_WORDS = FINGERPRINTS + BATCH_FINGERPRINTS + ROW_FINGERPRINTS

# A sync pattern is how a group's collectives fall among a meter's batches. Its cells are integers.
SYNC_BATCHES = 0
SYNC_USUAL_GAP = 1
SYNC_USUAL_OPERATIONS = 2
SYNC_USUAL_SYNCS = 3
SYNC_OUTLIERS = 4
OUTLIER_WORDS = 5
"""The batch in all, its epoch and its place in that, the gap before it, and its collectives."""
OUTLIERS_KEPT = 4
SYNC_MARKS = SYNC_OUTLIERS + OUTLIERS_KEPT * OUTLIER_WORDS
"""Mark ``k`` is the count of collectives at the latest batch whose lowest set bit is ``k``."""
MARKS_KEPT = 32
MARK_BITS = 40
"""Above them, a mark holds the low bits of its batch."""
MARK_CHECK = (1 << 20) - 1
SYNC_WORDS = SYNC_MARKS + MARKS_KEPT
