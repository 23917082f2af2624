"""A rank has taken a pass's last batch, and waits in native code for the iterator to be freed."""

from stallwatch_server.diagnosis.absence.cause import Cause, Suspect
from stallwatch_server.diagnosis.absence.stacks import main_thread

_LONGEST_S = 70.0
"""tf.data's autotuner can miss the call to stop, and then sleeps out its period of up to 60 s."""


def find_closing(suspect: Suspect) -> Cause | None:
    main, data = main_thread(suspect.process), suspect.report.data
    if not (data and main.stack and main.blocker and main.blocker.kind == "lock"):
        return None
    line = main.stack[0].where
    if not any(loader.exhausted and loader.site.where == line for loader in data.loaders):
        return None
    return Cause(
        kind="blocked",
        state="at the end of a pass over the data, waiting for the iterator's threads to end",
        lines=(("waits for its iterator to close", line),),
        advice="tf.data can take a minute over this, and then goes on. To avoid it, repeat() the "
        "data set instead of starting it anew, or set autotune.enabled to False in its options.",
        lasted_s=suspect.idle_s,
        ends_within_s=_LONGEST_S,
    )
