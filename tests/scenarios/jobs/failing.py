"""One rank comes to a bad end in the middle of training. The argument says which."""

import os
import signal
import sys
import threading

import anyframework
from anyframework import CULPRIT, MOMENT

fate = sys.argv[1]
world = anyframework.init()

for step in range(MOMENT + 20):
    if step == MOMENT and (world.rank == CULPRIT or fate == "all_raise"):
        if fate == "linger":
            threading.Thread(target=threading.Event().wait).start()
        if fate == "exit":
            sys.exit(0)  # <- exit
        if fate in ("SIGKILL", "SIGSEGV", "SIGSTOP"):
            os.kill(os.getpid(), getattr(signal, fate))
        else:
            raise ValueError("the label is out of range")  # <- raise
    world.allreduce("gradients")
world.finish()
