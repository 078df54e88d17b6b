import pytest

from moorage.cli.options import kind_and_name
from moorage.errors import InputError

KINDS = {"pod": ("po",), "job": ()}


@pytest.mark.parametrize(
    ("text", "read"),
    [
        ("train", (None, "train")),
        ("job", (None, "job")),
        ("job/train", ("job", "train")),
        ("job.batch/train", ("job", "train")),
        ("Pods/train-0", ("pod", "train-0")),
        ("po/a.b", ("pod", "a.b")),
        ("vision/train", (None, "vision/train")),
    ],
)
def test_a_kind_is_read_as_kubectl_reads_it(text, read):
    assert kind_and_name(text, KINDS) == read


def test_a_kind_needs_a_name():
    with pytest.raises(InputError, match="Write job/NAME"):
        kind_and_name("job/", KINDS)
