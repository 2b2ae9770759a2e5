"""Reading annotation files in CSV and xlsx format, and writing the official format."""

import io
import re
import zipfile

import numpy as np
import openpyxl
import pytest

from support.pairs import ANNOTATION_HEADER
from udcsit_builder.sources.tables.annotations import encode_official_annotations, read_annotations
from udcsit_datasets import UdcsitError
from udcsit_datasets.labels import count_label_groups

OFFICIAL_CSV = f"{ANNOTATION_HEADER}\n317,training,3,3,1,1,0,2\n20,test,1,1,0,,0,0\n"
NIGHT_LABELS = {"environment": 1, "time_of_day": 2, "light_source": 2, "glare": 1, "shimmer": 1, "streak": 0}
INDOOR_LABELS = {"environment": 0, "time_of_day": 0, "light_source": 0, "glare": 0, "shimmer": None, "streak": 0}
LABEL_NAMES = tuple(NIGHT_LABELS)
PAPER_HEADER = (
    "File,Set,Indoor/Outdoor (1/3),No distinction/Day/Night (1/2/3),"
    "Glare (0/1),Shimmer (0/1),Streak (0/1),Light sources (0/1/2/3)"
)
NAMED_VALUE_ROWS = "317,Train,Outdoor,night,yes,TRUE,no,Artificial\n020,testing,indoor,No distinction,n,n/a,false,none"
CSV_VARIANTS = {
    "bom": OFFICIAL_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": OFFICIAL_CSV.replace(",", "\t").encode("utf-16"),
    "semicolons": OFFICIAL_CSV.replace(",", ";").replace("317", "317,0").encode(),
    "title row": f"Café labels, May\n\n{OFFICIAL_CSV}\n,,,,,,,\n".encode("cp1252"),
    "paper header": OFFICIAL_CSV.replace(ANNOTATION_HEADER, PAPER_HEADER).replace("317", "317.npy").encode(),
    "readme header": OFFICIAL_CSV.replace("LightSource", "Light source").upper().replace("317", "317.0").encode(),
    "reversed columns": "\n".join(", ".join(line.split(",")[::-1]) for line in OFFICIAL_CSV.split()).encode(),
    "named values": f"{ANNOTATION_HEADER}\n{NAMED_VALUE_ROWS}".encode(),
    "duplicate rows": (OFFICIAL_CSV + OFFICIAL_CSV).encode(),
}


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "a.csv"


@pytest.fixture
def xlsx_path(tmp_path):
    return tmp_path / "a.xlsx"


@pytest.fixture(scope="module")
def real_records(samples_directory):
    return read_records(samples_directory / "annotation_udc_sit.csv")


def read_records(path):
    return read_annotations(path, path.name)


def read_splits_and_labels(path):
    """Return the (split, label indices) of each annotation record, by the record's key."""
    return {
        record.key: (record.split, {label: record.values.get(label) for label in LABEL_NAMES})
        for record in read_records(path)
    }


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variants_give_the_same_records(csv_path, variant):
    csv_path.write_bytes(CSV_VARIANTS[variant])
    assert read_splits_and_labels(csv_path) == {"317": ("train", NIGHT_LABELS), "20": ("test", INDOOR_LABELS)}


def test_xlsx_cover_worksheet_and_title_row_are_skipped(xlsx_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me"])
    worksheet = workbook.create_sheet()
    for row in (["Labels"], [], ANNOTATION_HEADER.split(","), [317.0, "training", 3, 3, True, 1.0, False, 2]):
        worksheet.append(row)
    workbook.save(xlsx_path)
    assert read_splits_and_labels(xlsx_path) == {"317": ("train", NIGHT_LABELS)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            OFFICIAL_CSV.replace("training,3", "training,2"),
            r"a.csv, row 2: '2' is not a valid value for environment; use 1 \(indoor\), 3",
        ),
        (OFFICIAL_CSV.replace("test", "dev"), "row 3: 'dev' is not a valid value for split"),
        (OFFICIAL_CSV.replace("317", ""), "row 2: it has labels but no file name"),
        (OFFICIAL_CSV.replace("317", "317,0"), "row 2: it has more fields"),
        (OFFICIAL_CSV.replace("Shimmer", "glare"), "two columns both mean glare"),
        ("just some words", "no header row"),
    ],
)
def test_invalid_csv_error_names_the_row_and_the_cause(csv_path, text, message):
    csv_path.write_text(text)
    with pytest.raises(UdcsitError, match=message):
        read_records(csv_path)


def test_oversized_file_is_rejected_before_it_is_read(csv_path):
    with csv_path.open("wb") as file:
        file.write(OFFICIAL_CSV.encode())
        file.truncate(10**10)
    with pytest.raises(UdcsitError, match="at most 32 MB"):
        read_records(csv_path)


def test_real_annotation_file_gives_the_counts_of_paper_table_b3(real_records):
    columns = {label: np.array([record.values[label] for record in real_records]) for label in LABEL_NAMES}
    counts = count_label_groups(columns)
    assert list(counts.values()) == [1754, 586, 1340, 649, 351, 2037, 1899, 1067, 273, 175, 1639, 253, 0, 2340]


def test_real_annotation_file_round_trips_exactly(real_records, samples_directory):
    encoded = encode_official_annotations({"id": record.key, **record.values} for record in real_records)
    assert encoded.strip() == (samples_directory / "annotation_udc_sit.csv").read_bytes().strip()


def test_id_that_resembles_a_formula_is_escaped_and_round_trips(csv_path):
    encoded = encode_official_annotations([{"id": "=1+1", "split": "test", **INDOOR_LABELS}])
    assert b"\n'=1+1," in encoded
    csv_path.write_bytes(encoded)
    assert read_splits_and_labels(csv_path) == {"=1+1": ("test", INDOOR_LABELS)}


def test_overrides_distinguish_blank_from_unknown_values(csv_path):
    csv_path.write_text("ID;DY;DX;Drop;Streak\n7.npy;−3;4,0;;\n8;;;Yes;nan\n9;;;no;Unknown\n10;unknown;unknown;;-\n")
    assert {record.key: record.values for record in read_records(csv_path)} == {
        "7": {"shift": (-3, 4)},
        "8": {"drop": True},
        "9": {"drop": None, "streak": None},
        "10": {"shift": None},
    }


@pytest.mark.parametrize(
    ("row", "message"), [("7,1.5,1,", "be integers"), ("7,1,,", "be integers"), ("7,,,maybe", "use yes or no")]
)
def test_invalid_override_is_rejected(csv_path, row, message):
    csv_path.write_text(f"id,dy,dx,drop\n{row}")
    with pytest.raises(UdcsitError, match=message):
        read_records(csv_path)


def test_shift_in_scientific_notation_is_read(csv_path):
    csv_path.write_text("id,dy,dx\n7,-1.2E+01,2.500000000000000000e+01")
    (record,) = read_annotations(csv_path, "shifts.csv")
    assert record.values == {"shift": (-12, 25)}


def write_formula_workbook(path, cell_xml, is_recalculated):
    """Write one row whose Streak value is a formula. `cell_xml` is the XML that follows that cell's reference."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Filename", "Streak", "Note"])
    workbook.active.append([7, "=0+1", "=1+1"])
    workbook.calculation.fullCalcOnLoad = None if is_recalculated else True
    buffer = io.BytesIO()
    workbook.save(buffer)
    with zipfile.ZipFile(buffer) as original, zipfile.ZipFile(path, "w") as edited:
        for name in original.namelist():
            edited.writestr(name, re.sub(rb'(?<=<c r="B2").*?(?=</c>)', cell_xml.encode(), original.read(name)))


@pytest.mark.parametrize(
    ("cell_xml", "is_recalculated"),
    [("><f>0+1</f>", True), ("><f>0+1</f><v/>", False), ("><f>0+1</f><v>0</v>", False)],
)
def test_formula_without_a_calculated_result_is_rejected(xlsx_path, cell_xml, is_recalculated):
    write_formula_workbook(xlsx_path, cell_xml, is_recalculated)
    with pytest.raises(UdcsitError, match=r"a\.xlsx, row 2: it has a formula"):
        read_records(xlsx_path)


@pytest.mark.parametrize(
    ("cell_xml", "expected"),
    [("><f>0+1</f><v>1</v>", {"streak": 1}), ("><f>0+0</f><v>0</v>", {"streak": 0}), (' t="str"><f>""</f><v></v>', {})],
)
def test_formula_gives_its_calculated_result(xlsx_path, cell_xml, expected):
    write_formula_workbook(xlsx_path, cell_xml, is_recalculated=True)
    assert [record.values for record in read_records(xlsx_path)] == [expected]


def test_corrupt_worksheet_is_rejected(xlsx_path):
    write_formula_workbook(xlsx_path, "><v>1", is_recalculated=True)
    with pytest.raises(UdcsitError, match=r"a\.xlsx: cannot be read as xlsx"):
        read_records(xlsx_path)


def test_empty_rows_do_not_count_towards_the_row_limit(csv_path):
    csv_path.write_text("Filename,Streak\n7,1\n" + ",\n" * 1_000_000)
    assert [record.id for record in read_records(csv_path)] == ["7"]


def test_formatted_last_row_of_a_worksheet_does_not_count_towards_the_row_limit(xlsx_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Filename", "Streak"])
    workbook.active.append([7, 1])
    workbook.active.cell(2**20, 1).number_format = "0.00"
    workbook.save(xlsx_path)
    assert [record.id for record in read_records(xlsx_path)] == ["7"]
