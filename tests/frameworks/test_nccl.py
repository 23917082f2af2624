"""Scenarios under NCCL, with all ranks on one GPU. A machine without one skips them, in CI too."""

import dataclasses
import shutil

import pytest

from tests.scenarios import test_scenarios
from tests.scenarios.scenario import catalog

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs an NVIDIA GPU")

NAMES = [
    "device_with_uneven_batches",
    "ddp_join_no_sync_and_handles",
    "fewer_batches_then_barrier",
    "collective_on_one_rank",
    "backward_is_skipped",
    "ddp_evaluates_on_one_rank",
    "fsdp_layer_is_skipped",
    "extra_collective_pairs_silently",
    "waits_for_a_lock",
    "raises",
    "one_rank_works_while_the_rest_wait",
    "pipeline_with_a_slow_stage",
]


@pytest.mark.parametrize("name", NAMES)
def test_scenario(name, tmp_path):
    (scenario,) = [each for each in catalog() if each.name == name]
    variables = {key: value for key, value in scenario.variables.items() if key != "AS_ON_A_DEVICE"}
    scenario = dataclasses.replace(scenario, certainty=None, variables=variables)
    test_scenarios.test_scenario(scenario, "torch-nccl", tmp_path)
