"""A failed sync raises at once on every rank, and no engine generates from half an update."""

import other_jobs
import pytest
from serving import PATIENCE
from trl_job import MATCHES, run

pytestmark = pytest.mark.timeout(2 * PATIENCE)

FAULTS = pytest.mark.parametrize(
    "fault", [other_jobs.unknown_tensor, other_jobs.tensor_without_data]
)


def assert_all_raise_and_recover(ranks):
    for error, gaps in ranks:
        assert "typo" in error
        assert max(gaps) < MATCHES


@FAULTS
def test_a_fault_on_the_main_rank_reaches_one_that_sends_nothing(checkpoint, server, fault):
    assert_all_raise_and_recover(
        run(2, other_jobs.fail_on_one_rank, checkpoint, server.url, 0, fault)
    )


@FAULTS
@pytest.mark.parametrize("workers", [1, 2])
def test_a_fault_on_another_rank_reaches_every_colocated_engine(checkpoint, fault, workers):
    size = {"vllm_tensor_parallel_size": workers}
    assert_all_raise_and_recover(
        run(2, other_jobs.fail_on_one_rank, checkpoint, None, 1, fault, **size)
    )


def test_a_half_written_colocated_engine_refuses_requests_until_the_next_sync(checkpoint):
    ((error, refusal, gap),) = run(1, other_jobs.fail_after_writing, checkpoint)
    assert "no room to repack" in error
    assert "cannot serve" in refusal
    assert gap < MATCHES


def test_several_hosts_need_an_endpoint_only_if_their_ranks_publish_together(checkpoint):
    assert run(2, other_jobs.attach_on_two_hosts, checkpoint) == ["", ""]
    for error in run(2, other_jobs.attach_on_two_hosts, checkpoint, fsdp=True):
        assert "tcp://ADDRESS:PORT" in error


def test_an_argument_that_a_colocated_engine_would_ignore_is_refused(checkpoint):
    (error,) = run(1, other_jobs.attach_to_colocated_with, checkpoint, required=0)
    assert "leave out required=" in error


def test_a_colocated_engine_that_started_without_the_backend_is_refused(checkpoint):
    (error,) = run(1, other_jobs.make_before_import, checkpoint)
    assert "before making the trainer" in error
