import io

import pytest

from moorage.errors import InputError
from moorage.tables import read_table, write_table

PLAIN = "name,count\nZo\u00eb,1200\nb,2\n"


def read(tmp_path, data):
    path = tmp_path / "t.csv"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return [(row.text("name"), row.integer("count")) for row in read_table(path, ("name", "count"))]


@pytest.mark.parametrize(
    "data",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", ";"),
        PLAIN.replace(",", "\t"),
        "sep=;\n" + PLAIN.replace(",", ";"),
        "Fleet, as of May\n\n" + PLAIN.replace("\nb", "\n\n,\n# remark\nb") + "\n\n",
        ' COUNT , Note,"Name"\n"1,200",x, Zo\u00eb\n2.0,,b',
        "name,count,\nZo\u00eb,1.2e3,\nname,count,\nb,2,\n",
    ],
)
def test_every_way_of_saving_a_table_reads_the_same(tmp_path, data):
    assert read(tmp_path, data) == [("Zo\u00eb", 1200), ("b", 2)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "t.csv, line 1, column name: the header lacks it"),
        ("title\nname,amount\n", "t.csv, line 2, column count: the header lacks it"),
        ("name,count,Count\n", "line 1, column count: the header names it twice"),
        ('name,count\n"two\nlines",1\n\nb,many\n', 't.csv, line 5, column count: "many" is not a number'),
        ("name,count\na\n", "line 2, column count: it is empty"),
        ("name,count\na,-1\n", "line 2, column count"),
        ("name,count\na,1.5\n", "not a whole number"),
        ("name,count\na,1.000\n", "could mean units or thousands"),
        ("name;count\na;1,000\n", "could mean units or thousands"),
        ("name,count\na,1,200\n", "line 2, column 3: the header has only 2 columns"),
        ('name,count\n"a,1\n', "line 2: a quoted cell is malformed"),
        (b"PK\3\4\0", "it is not text"),
    ],
)
def test_an_error_names_file_line_and_column(tmp_path, data, message):
    with pytest.raises(InputError) as refusal:
        read(tmp_path, data)

    assert message in str(refusal.value)


def test_names_stay_text_in_a_spreadsheet():
    stream = io.StringIO()

    write_table(stream, ("name", "n"), [("=1+1", -2), ("a,b", 0)])

    assert stream.getvalue() == 'name,n\n\'=1+1,-2\n"a,b",0\n'
