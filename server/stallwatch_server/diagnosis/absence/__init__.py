"""Why a rank that waits for no other rank does not move: one module per cause."""
