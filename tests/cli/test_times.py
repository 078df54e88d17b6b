from datetime import UTC, datetime

import pytest

from moorage.cli.times import parse_time, show_time, zone_named
from moorage.errors import InputError

FRIDAY = datetime(2027, 1, 1, 12, tzinfo=UTC)
BERLIN = zone_named("Europe/Berlin")


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("2027-01-07 09:00", "2027-01-07 09:00 CET"),
        (" 2027/7/7  9:00:30 ", "2027-07-07 09:00:30 CEST"),
        ("2027-01-07", "2027-01-07 00:00 CET"),
        ("2027-01-07T09:00:00Z", "2027-01-07 10:00 CET"),
        ("2027-01-07 09:00 -05:00", "2027-01-07 15:00 CET"),
        ("2027-01-07T09:00+0530", "2027-01-07 04:30 CET"),
        ("2027-01-07 09:00 Asia/Tokyo", "2027-01-07 01:00 CET"),
        ("+3d", "2027-01-04 13:00 CET"),
        ("+1d 1.5h", "2027-01-02 14:30 CET"),
        ("now", "2027-01-01 13:00 CET"),
        ("Thursday 9:00", "2027-01-07 09:00 CET"),
        ("fri 12:00", "2027-01-08 12:00 CET"),
        ("tomorrow", "2027-01-02 00:00 CET"),
    ],
)
def test_a_time_is_read_as_people_type_it_and_shown_with_its_zone(typed, shown):
    assert show_time(parse_time(typed, "--start", FRIDAY, BERLIN), BERLIN) == shown


@pytest.mark.parametrize(
    "typed",
    [
        "",
        "01/02/2027",
        "2027-02-30",
        "2027-03-28 02:30",
        "2027-10-31 02:30",
        "+3",
        "+999999999w",
        "monday 25:00",
        "2027-01-07 09:00 ../etc",
        "9999-01-01",
    ],
)
def test_a_time_that_is_none_or_could_be_two_is_refused_by_name(typed):
    with pytest.raises(InputError, match=r"^--start: "):
        parse_time(typed, "--start", FRIDAY, BERLIN)
