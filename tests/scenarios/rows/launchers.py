"""Jobs that never come together, lose a node or their network, and their healthy look-alikes."""

import contextlib
from dataclasses import dataclass
from functools import partial

from tests.launchers.cluster import NODES, Cluster, ranks_on
from tests.scenarios.scenario import Scenario, everyone, nobody
from tests.support.tools import STALLWATCH

TORCH = ("torch",)
THREE_OR_MORE = (3, 4, 5, 6, 8)
EVEN = (2, 4, 6, 8)


@dataclass(frozen=True)
class OnTwoNodes(Scenario):
    @contextlib.contextmanager
    def start(self, folder, draw):
        with Cluster(folder) as cluster:
            launch = cluster.launcher(draw.framework, draw.ranks, [self.script, *self.args])
            command = [STALLWATCH, "run", *self.options, "--", *launch.command]
            variables = {**launch.variables, "FRAMEWORK": draw.framework, **self.variables}
            with cluster.start(folder, command, variables) as job:
                job.cluster = cluster
                yield job


def node_of_culprit(draw):
    return next(name for name in NODES if draw.culprit in ranks_on(name, draw.ranks))


def culprits_node(draw):
    return ranks_on(node_of_culprit(draw), draw.ranks)


def second_half(draw):
    return list(range(draw.ranks, 2 * draw.ranks))


def once_training(fault):
    def act(job, draw):
        job.await_output("training", draw.ranks)
        job.await_output(f"watching {draw.ranks} of {draw.ranks}")
        fault(job.cluster, node_of_culprit(draw))

    return act


def silence_sidecar(cluster, name):
    cluster.drop_packets(name, "ip saddr 10.99.0.1 tcp sport 8642")


def part_nodes(cluster, name):
    cluster.drop_packets(name, "ip saddr != 10.99.0.1 iifname eth0")


def part_nodes_and_begin(job, draw):
    once_training(part_nodes)(job, draw)
    (job.folder / "begin").touch()


def pages_for_the_last_attempt_alone(job, draw):
    assert job.finish() == 1, job.story()
    assert [page["attempt"] for page in job.pages()] == [1], job.story()
    assert job.document()["job"]["state"] == "failed"


joining = partial(Scenario, script="joining.py", kind="startup_stall")
unwatched = partial(Scenario, script="unwatched.py", variables={"PAUSE": "7"})
restarted = partial(
    Scenario,
    script="restarted.py",
    frameworks=TORCH,
    sizes=(2, 3, 4),
    options=("--stall-after", "30"),
    variables={"PET_MAX_RESTARTS": "1"},
)
on_two_nodes = partial(
    OnTwoNodes, script="healthy.py", args=("steady",), sizes=EVEN, variables={"PAUSE": "600"}
)
node_lost = partial(on_two_nodes, kind="node_lost", certainty="likely", blamed=culprits_node)

SCENARIOS = [
    joining("half_never_start", args=("half",), frameworks=TORCH, blamed=second_half, sizes=EVEN),
    joining("two_claim_one_rank", args=("twice",), frameworks=TORCH, mentions=("claims to be",)),
    joining("each_believes_it_is_alone", args=("alone",), blamed=everyone, mentions=("alone",)),
    joining(
        "world_sizes_disagree",
        args=("other_size",),
        frameworks=TORCH,
        sizes=THREE_OR_MORE,
        mentions=("disagree",),
    ),
    joining("one_rank_hangs_before_it_joins", args=("lock",), line="lock"),
    joining("one_rank_exits_before_it_joins", args=("exit",), mentions=("status 0|left",)),
    unwatched("one_rank_is_not_watched", args=("exec",)),
    unwatched("only_a_ranks_wrapper_is_watched", args=("child",)),
    restarted("torchrun_restarts", args=("1",)),
    restarted(
        "torchrun_uses_up_its_restarts",
        args=("2",),
        kind="rank_failed",
        line="raise",
        act=pages_for_the_last_attempt_alone,
        in_ci=False,
    ),
    node_lost("link_is_cut", act=once_training(Cluster.cut_link)),
    node_lost("node_dies", act=once_training(Cluster.kill_everything_on)),
    on_two_nodes(
        "packets_are_dropped", kind="transport_stall", blamed=nobody, act=once_training(part_nodes)
    ),
    on_two_nodes(
        "packets_are_dropped_before_the_first_step",
        args=("steady", "held"),
        kind="transport_stall",
        blamed=nobody,
        act=part_nodes_and_begin,
        in_ci=False,
    ),
    on_two_nodes(
        "one_node_cannot_report",
        act=once_training(silence_sidecar),
        options=("--stall-after", "3", "--listen", "0.0.0.0:8642"),
        variables={"PAUSE": "12"},
    ),
]
