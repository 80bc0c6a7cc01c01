import gzip

import pytest

from bench.datasets import available, load

HEADER = "Cylinders,Displacement,Horsepower,Weight,Acceleration,Model_Year,Origin,ground_truth\n"
ROWS = "1,2,3,4,5,6,7,8\n-1,0.5,0,1e3,0,0,0,16.5\n"


@pytest.mark.parametrize("name", ["train_auto.csv", "auto_train.csv", "auto_train.csv.gz"])
@pytest.mark.parametrize(
    "text", [HEADER + ROWS, "\ufeff" + (HEADER + ROWS + "\n").replace("\n", "\r\n")]
)
def test_the_published_files_are_read(tmp_path, name, text):
    content = text.encode()
    (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith("gz") else content)
    x, y = load(tmp_path, "auto", "train")
    assert x.tolist() == [[1, 2, 3, 4, 5, 6, 7], [-1, 0.5, 0, 1000, 0, 0, 0]]
    assert y.tolist() == [[8], [16.5]]
    assert available(tmp_path) == ["auto"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ((HEADER + ROWS).replace(",", ";"), "8 comma-separated columns"),
        (ROWS, "ends with 'ground_truth'"),
        (HEADER, "no rows"),
        (HEADER + "0,1,2,3,4,5,6,7,8\n", "more fields than its header"),
        (HEADER.replace("Horsepower,Weight", "Weight,Horsepower") + ROWS, "must be 'Horsepower'"),
        (HEADER + ROWS.replace("0.5", "?"), r"row 2, column 'Displacement' .* found '\?'"),
        (HEADER + ROWS.replace(",16.5", ""), "row 2, column 'ground_truth' must be a finite"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, text, message):
    (tmp_path / "train_auto.csv").write_text(text)
    with pytest.raises(ValueError, match=f"train_auto.csv: .*{message}"):
        load(tmp_path, "auto", "train")


def test_the_two_splits_must_be_there_once_and_agree(tmp_path):
    (tmp_path / "train_auto.csv").write_text(HEADER + ROWS)
    with pytest.raises(FileNotFoundError, match=r"no test_auto\.csv"):
        load(tmp_path, "auto", "test")
    (tmp_path / "test_auto.csv").write_text(HEADER.replace("Origin", "Make") + ROWS)
    with pytest.raises(ValueError, match="differs from that of the training file"):
        load(tmp_path, "auto", "test")
    (tmp_path / "auto_test.csv").write_text(HEADER + ROWS)
    with pytest.raises(ValueError, match="keep one"):
        load(tmp_path, "auto", "test")


def test_a_class_label_is_0_or_1(tmp_path):
    header = ",".join([*map(str, range(28)), "ground_truth"])
    (tmp_path / "train_loan.csv").write_text(f"{header}\n{'0,' * 28}2\n")
    with pytest.raises(ValueError, match="must be 0 or 1, found '2'"):
        load(tmp_path, "loan", "train")
