"""One file, saved in many ways."""

import csv
import io
import zipfile
from datetime import date, datetime
from decimal import Decimal

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.drops import Drops
from tieout.capture.poll.files import grid
from tieout.capture.poll.files.columns import BadCell, column
from tieout.config.kinds import Files, PollSettings
from tieout.model.errors import ConfigError, TieoutError

TYPES = {"doc_no": "bigint", "name": "text", "day": "date", "amount": "numeric"}
ROWS = [
    {"doc_no": "1", "name": "Итого, ООО", "day": "2024-02-01", "amount": "1234.5"},
    {"doc_no": "2", "name": None, "day": "2024-01-31", "amount": "-1000"},
]


def rows(folder, content, name="full.csv", types=TYPES, key=("doc_no",), **options):
    drops = Drops(folder, types=types, key=key, **options)
    drops.put(name, content)
    return [row for page in drops.source.poll(None) for row in page.rows]


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, lines in sheets.items():
        sheet = book.create_sheet(title)
        for line in lines:
            sheet.append(line)
    book.save(saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        'doc_no,name,day,amount\n1,"Итого, ООО",2024-02-01,1234.50\n2,,2024-01-31,-1000',
        "\ufeffsep=;\r\nDoc No.;Name;Day;Amount\r\n1;Итого, ООО;01.02.2024;1\u00a0234,5\r\n2;;31.01.24;-1.000\r\n",
        '"Big" report, May\n\n\tAMOUNT\tday\tx\tDocNo\tname\t\n\t$1,234.50\t2/1/2024\t\t1\t Итого, ООО \t\n\n'
        "\t(1,000)\t1/31/2024 12:00 AM\t\t2.0\t\t\n\t234.50\t\t\t\t\t\nPrinted by accounts\n",
        "doc_no|name|day|amount\n|||(EUR)\n1|Итого, ООО|1 февраля 2024 г.|1'234.5\n"
        "Subtotal|||1234.5\ndoc_no|name|day|amount\n"
        "2||Jan 31st, 2024|1000-\n|Всего:||234.5\n(2 rows)\n",
        'doc_no, name, day, amount\n1, "Итого, ООО", 01/02/2024, 1.2345E3\n2, "", 31/01/2024, −1000.00\n',
    ],
)
def test_the_same_data_saved_another_way_gives_the_same_rows(tmp_path, text):
    assert rows(tmp_path, text) == ROWS


def test_an_encoding_is_declared_and_never_guessed(tmp_path):
    content = "doc_no;name;day;amount\n1;Итого, ООО;01.02.2024;1234,5\n".encode("cp1251")
    with pytest.raises(TieoutError, match=r"full\.csv is not utf-8 text.*file\.encoding"):
        rows(tmp_path, content)
    assert rows(tmp_path, content, encoding="cp1251") == ROWS[:1]
    with pytest.raises(ValueError, match="not an encoding"):
        Files(encoding="cp9999")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1,a,01/02/2024,5\n", r"row 2, column day: '01/02/2024' can be 2024-02-01 or 2024-01-02.*file\.dates"),
        ("1,a,,5\n2,a,,1.234\n", r"row 3, column amount: '1.234' can be 1234 or 1.234.*file\.decimal"),
        ('1,a,,1.5\n2,a,,"1,5"\n', "row 3, column amount: '1,5' is not written as"),
        ("1,a,31/01/2024,5\n2,a,01/31/2024,5\n", "row 3, column day: '01/31/2024' is not written as"),
        ("1,a,2024-02-30,5\n", "row 2, column day: '2024-02-30' cannot be read as date"),
        ("1,a,2024-02-01 10:00,5\n", "has a time"),
        ("1,a,,-\n", r"'-' cannot be read as numeric.*file\.nulls"),
        ("1,a,,4.07028E+19\n", "a spreadsheet has rounded"),
        ("1,a,,$5\n2,a,,€5\n", "row 3, column amount: '€5' is in another currency"),
        ("1.5,a,,5\n", "column doc_no: '1.5' has a fraction"),
        ("1,a\0,,5\n", "zero byte"),
        ("1,a,,5\n,b,,5\n", "row 3, column doc_no: the key is empty"),
        ("1,a,,5\nNULL,b,,5\n", "row 3, column doc_no: 'NULL' leaves the key empty"),
        ("1,a,,5\nsee the note\n2,b,,5\n", "row 3 has no doc_no, and rows follow it"),
        ("1,a,,5\n2,b", "row 3 has 2 cells, and the header has 4"),
        ("1,a,,5\nAcme L", "row 3 has 1 cell,"),
        ("1,a,45322,5\n", "count of days"),
        ("1,a,,5\n2,a,,5\n\n1.0,b,,5\n", "rows 2 and 5, column doc_no: the key 1 is there twice"),
        ("1,a,,1,50\n", "row 2 has 5 cells"),
        ('1,a,,5\n2,"b', "row 3: unexpected end of data"),
        ("1," + "x" * 4_000_000, "line of over"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_or_broken_is_refused_with_its_place(tmp_path, body, message):
    with pytest.raises(TieoutError, match=rf"^full\.csv.*{message}"):
        rows(tmp_path, "doc_no,name,day,amount\n" + body)


def test_options_or_a_far_row_settle_what_is_ambiguous(tmp_path):
    text = "doc_no;name;day;amount\n" + "".join(f"{n}; a ;01/02/2024;1.234\n" for n in range(10_100))
    first = rows(tmp_path, text + "-1;n/a;;-\n", dates="mdy", decimal=",", nulls=("-", "n/a"), trim=False)
    assert first[0] == {"doc_no": "0", "name": " a ", "day": "2024-01-02", "amount": "1234"}
    assert first[-1] == {"doc_no": "-1", "name": None, "day": None, "amount": None}
    first = rows(tmp_path, text + "-1;;13/02/2024;0.125\n")
    assert first[0] == {"doc_no": "0", "name": "a", "day": "2024-02-01", "amount": "1.234"}


def test_columns_must_be_there_once(tmp_path):
    with pytest.raises(TieoutError, match=r"row 1: there is no column amount\. Did you mean 'amont'"):
        rows(tmp_path, "doc_no,name,day,amont\n1,a,,5\n")
    with pytest.raises(TieoutError, match="2 columns are called amount"):
        rows(tmp_path, "doc_no,name,day,amount,Amount\n1,a,,5,6\n")
    with pytest.raises(TieoutError, match="no header with doc_no"):
        rows(tmp_path, "1,a,,5\n")


def test_a_text_key_that_reads_like_totals_is_never_dropped_from_among_the_rows(tmp_path):
    table = {"types": {"name": "text", "amount": "numeric"}, "key": ("name",)}
    found = rows(tmp_path, "name,amount\nTotal Energies,1\nShell plc,\nTotal:,1\n", **table)
    assert [row["name"] for row in found] == ["Total Energies", "Shell plc"]
    with pytest.raises(TieoutError, match=r"row 2 looks like totals.*file\.totals"):
        rows(tmp_path, "name,amount\nTotal,1\nShell,2\n", **table)
    assert len(rows(tmp_path, "name,amount\nTotal,1\nShell,2\n", totals=(), **table)) == 2


def test_times_are_placed_by_the_declared_zone():
    zoned = column("timestamptz", PollSettings(timezone="Europe/Riga"))
    for cells in (
        ["2024-07-01T12:00:00"],
        ["01.07.2024 12:00:00"],
        ["1 Jul 2024 9:00 AM UTC"],
        ["2024-07-01 11:00+02"],
    ):
        assert zoned(cells) == ["2024-07-01 09:00:00+00:00"]
    assert zoned(["2024-10-27 03:30", "2024-03-31 03:30"]) == ["2024-10-27 00:30:00+00:00", "2024-03-31 01:30:00+00:00"]
    with pytest.raises(BadCell, match="timezone"):
        column("timestamptz", PollSettings())(["2024-07-01 12:00"])


def test_types_are_inferred_with_care(tmp_path):
    drops = Drops(tmp_path, key=("DocNo",), deleted="op", settings={"types": {"rate": "numeric(5,2)"}})
    with pytest.raises(ConfigError, match="No file matches"):
        drops.source.describe()
    drops.put(
        "full-1.csv",
        "Doc No;Code;Account;Phone;VAT;VAT %;Paid;Day;At;Sent;Note;Rate;Op;Old Name\n"
        "1;7;40702810900000012345;+371200;100;21;true;31.01.2024;2024-01-31;2024-01-31T10:00Z;;1;;1\n"
        "2;007;1;+371201;200;5,5;FALSE;;2024-01-31 10:00;;;1;;2\nTotal;;;;300;;;;;;;;;\n",
    )
    drops.put("full-2.csv", "")
    drops.source.types = {"OldName": "text", "rate": "integer"}
    assert drops.source.describe() == (
        {"DocNo": "bigint", "code": "text", "account": "text", "phone": "text", "vat": "numeric", "vat_pct": "numeric"}
        | {"paid": "boolean", "day": "date", "at": "timestamp without time zone", "sent": "timestamp with time zone"}
        | {"note": "text", "rate": "numeric(5,2)", "OldName": "text"},
        ("DocNo",),
    )


def test_a_workbook_gives_the_same_rows(tmp_path):
    lines = [["Report"], [], [None, "Doc No", "Name", "Day", "Amount"]]
    lines += [[None, 1, "Итого, ООО", date(2024, 2, 1), 1234.5], [None, "2", None, datetime(2024, 1, 31), "-1 000,00"]]
    content = workbook(notes=[["About"]], docs=[*lines, [None, "Total", None, None, "=SUM(E4:E5)"]])
    assert rows(tmp_path, content, "full.XLSX") == ROWS
    header = list(TYPES)
    content = workbook(may=[header, [1, 0.1 + 0.2, None, 1.234]], june=[header, [1, 4.07e19, None, "#REF!"]])
    assert rows(tmp_path, content, "full.XLSX", sheet="may") == [
        {"doc_no": "1", "name": "0.3", "day": None, "amount": "1.234"}
    ]
    for bad, options, message in [
        (content, {}, r"sheets may and june\. Set file\.sheet"),
        (content, {"sheet": "jun"}, "Did you mean 'june'"),
        (content, {"sheet": "june"}, "row 2, column name: .* more digits than a workbook keeps"),
        (workbook(a=[header, [1, "#REF!", None, 1]]), {}, "'#REF!' is a formula's error"),
        (workbook(a=[header, [1, "a", None, "=2*3"]]), {}, "row 2, column amount: .* never calculated"),
        (content[:-30], {}, "is cut short"),
    ]:
        with pytest.raises(TieoutError, match=message):
            rows(tmp_path, bad, "full.XLSX", **options)


def test_a_workbook_that_unpacks_past_the_limit_is_refused_unread(tmp_path):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(grid._LARGEST_REST + 1))
    with pytest.raises(TieoutError, match="unpacks to over"):
        rows(tmp_path, packed.getvalue(), "full.xlsx")


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(
            st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r")).map(str.strip),
            st.dates(date(1900, 1, 1)),
            st.decimals(-(10**9), 10**9, places=3),
        ),
        min_size=1,
        max_size=6,
    ),
    st.sampled_from(",;\t|"),
    st.sampled_from([("", "."), (",", "."), (".", ","), (" ", ","), ("'", ".")]),
    st.sampled_from(["%Y-%m-%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%b-%Y", "%Y%m%d"]),
    st.booleans(),
)
def test_a_file_is_read_exactly_or_called_ambiguous(tmp_path, data, separator, marks, days, declared):
    spelled = str.maketrans(dict(zip(",.", marks, strict=True)))
    writer = csv.writer(text := io.StringIO(), delimiter=separator)
    writer.writerow(TYPES)
    writer.writerows(
        [n, name, f"{day:{days}}", f"{amount:,}".translate(spelled)] for n, (name, day, amount) in enumerate(data)
    )
    options = {"decimal": marks[1], "dates": "mdy" if days.startswith("%m") else "dmy"} if declared else {}
    try:
        found = rows(tmp_path, text.getvalue(), **options)
    except TieoutError as error:
        assert not declared and "no other row settles it" in str(error)
    else:
        assert [(row["name"] or "", date.fromisoformat(row["day"]), Decimal(row["amount"])) for row in found] == data


@settings(max_examples=300)
@given(st.text("0123-., \u00a0", max_size=9), st.sampled_from([None, ".", ","]))
def test_a_number_means_the_same_in_a_chunk_of_any_kind(text, decimal):
    def read(*cells):
        try:
            return column("numeric", PollSettings(capture="file", file=Files(decimal=decimal)))(cells)[0]
        except BadCell:
            return "refused"

    assert read(text) == read(text, "NULL")
