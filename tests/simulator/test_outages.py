import pytest

from moorage.placement.model.requests import NodePolicy
from moorage.simulator.jobs import PodSize, read_jobs
from moorage.simulator.outages import Losses, Outage, OutageReplay
from moorage.simulator.replay import packer_for
from moorage.simulator.trace import read_nodes


@pytest.fixture
def replay(tmp_path):
    def run(job_gpus, *outages):
        """On two nodes of two cards, with jobs of 1,000 s and a checkpoint every 100 s."""
        (tmp_path / "nodes.csv").write_text("sn,cpu_milli,memory_mib,gpu,model\na,0,0,2,X\nb,0,0,2,X\n")
        jobs = "".join(f"0,1000,{gpus}\n" for gpus in job_gpus)
        (tmp_path / "jobs.csv").write_text(f"submission_time,duration,num_gpu\n{jobs}")
        pods = read_jobs(tmp_path / "jobs.csv", PodSize(2, 0, 0))
        hosts = read_nodes(tmp_path / "nodes.csv")
        replayed = OutageReplay(hosts, pods, packer_for(NodePolicy.DEFAULT, pods), outages, 100)
        last_moment, _ = replayed.timed().curve[-1]
        return replayed.losses, last_moment

    return run


def test_a_gang_hangs_waits_for_its_card_and_goes_on_from_its_checkpoint(replay):
    losses, ends = replay([4], Outage("a", "0", 250, 600, hangs_seconds=30))

    assert losses == Losses(closed=350, hung=4 * 30, redone=4 * 50, jobs_hit=1, restarts=[350])
    assert ends == 600 + 800


@pytest.mark.parametrize(("card", "closed", "hit"), [("0", 100, 1), ("", 200, 2)])
def test_a_card_s_outage_spares_its_neighbour_and_a_node_s_does_not(replay, card, closed, hit):
    losses, _ = replay([1, 1, 1, 1], Outage("a", card, 100, 200))

    assert (losses.closed, losses.jobs_hit) == (closed, hit)


def test_overlapping_outages_close_a_card_once_and_until_the_last_ends(replay):
    losses, _ = replay([4], Outage("a", "0", 100, 500), Outage("a", "", 200, 300))

    assert (losses.closed, losses.restarts) == (400 + 100, [400])
