import pytest

from jaxhpc.errors import BadInput
from jaxhpc.submission import units

SIZES = {"8G": 8192, "8GB": 8192, "8 gb": 8192, "8GiB": 8192, "1.5g": 1536, "500M": 500, "1T": 2**20}
TIMES = {
    **dict.fromkeys(
        ["90m", "1h30m", "1h 30min", "1.5h", "01:30:00", "1:30:00", "90 minutes", "0-01:30"], 5400
    ),
    **dict.fromkeys(["2-00:00:00", "2d", "48:00:00", "2-0"], 172800),
    "45s": 45,
}


@pytest.mark.parametrize("text", SIZES)
def test_sizes(text):
    assert units.megabytes(text, "--mem") == SIZES[text]


@pytest.mark.parametrize("text", TIMES)
def test_times(text):
    assert units.seconds(text, "--time") == TIMES[text]


@pytest.mark.parametrize(
    ("read", "value", "message"),
    [
        (units.megabytes, "8", "no unit"),
        (units.megabytes, 8, "no unit"),
        (units.megabytes, "1,5G", "not a size"),
        (units.megabytes, "0G", "more than nothing"),
        (units.megabytes, "9" * 400 + "G", "less"),
        (units.seconds, "90", "no unit"),
        (units.seconds, "1:30", "1h30m or 1m30s"),
        (units.seconds, "1h30", "not a time"),
        (units.seconds, "1:99:00", "not a time"),
        (units.seconds, "-5m", "not a time"),
    ],
)
def test_what_is_unclear_is_refused(read, value, message):
    with pytest.raises(BadInput, match=message):
        read(value, "it")
