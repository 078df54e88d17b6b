from datetime import UTC, datetime

from moorage.api.v1alpha1.pipelines import Decision, StepResult
from moorage.cli.commitment_output import print_decisions
from moorage.commitments.commands.bookings import SlotView


def test_a_weigher_that_had_no_host_to_score_is_left_out(capsys):
    steps = (StepResult("room", hosts_left=0), StepResult("spare-borrowers"))
    decision = Decision(datetime(2027, 1, 7, tzinfo=UTC), "gpu-slots", step_results=steps)

    print_decisions([SlotView("launch-0", "", 8, [], {}, decisions=(decision,))], UTC)

    assert capsys.readouterr().out.splitlines()[1:] == ["  room: 0 hosts left"]
