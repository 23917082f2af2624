from tests.frameworks.probed import ProbedJob, horovod_ranks, torch_ranks


def test_unknown_versions_run_untouched_and_say_why(tmp_path):
    with ProbedJob(tmp_path, horovod_ranks("horovod_unknown_version.py", 1)) as job:
        job.finish(1)
        horovod, torch = job.record(0).facts.blind
        assert horovod == "horovod 0.99.0 is not supported; 0.28 is"
        assert torch.startswith("torch 2.1.") and "is not supported" in torch
        assert not job.ledger(0).calls


def test_errors_pass_through_and_a_hook_that_fails_is_switched_off(tmp_path):
    with ProbedJob(tmp_path, torch_ranks("torch_broken_hook.py", 1)) as job:
        job.finish(1)
        (why,) = job.record(0).facts.blind
        assert why.startswith("torch.distributed: the probe failed with TypeError")
        assert [group.exact for group in job.ledger(0).groups] == [False]
