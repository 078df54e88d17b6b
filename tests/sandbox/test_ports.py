import random

from moorage.sandbox import processes


def test_a_port_that_another_process_has_chosen_and_not_yet_bound_is_passed_over(monkeypatch):
    theirs, spare = processes.free_port(), processes.free_port()
    processes._claims.pop().close()
    # Another process starts with no memory of either port.
    monkeypatch.setattr(processes, "_handed_out", set())
    monkeypatch.setattr(random.SystemRandom, "sample", lambda *_: [theirs, spare])

    assert processes.free_port() == spare
    assert processes.free_port(spare) == spare
