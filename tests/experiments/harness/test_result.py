import json
from pathlib import Path

import pytest

from tq.course import recorded
from tq.experiments.results import read_result, write_result

VERSION_1 = Path(__file__).parent / "result_format_1.json"
RECORDED = sorted((Path(__file__).parents[3] / "book/results").glob("*.json"))


def test_a_version_1_file_opens_with_its_numbers_and_is_written_back_in_todays_format(tmp_path):
    result = read_result(VERSION_1)
    assert result["summary"] == json.loads(VERSION_1.read_bytes())["summary"]
    write_result(result, tmp_path / "today.json")
    assert read_result(tmp_path / "today.json") == result and result["format"] == 2


@pytest.mark.parametrize(
    "text, cause", [('{"format": 3}', "has format 3"), ("[]", "no format version"), ("{", "not a result")]
)
def test_other_files_are_refused(tmp_path, monkeypatch, text, cause):
    (tmp_path / "new.json").write_text(text)
    monkeypatch.setitem(recorded.__globals__, "FOLDER", tmp_path)
    with pytest.raises(ValueError, match=cause):
        recorded("new")
    with pytest.raises(FileNotFoundError, match="the book has new"):
        recorded("old")


@pytest.mark.parametrize("path", RECORDED, ids=lambda path: path.stem)
def test_a_recorded_result_is_small_and_says_where_it_came_from(path):
    result = recorded(path.stem)
    assert all(result[key] for key in ("command", "commit", "versions", "hardware")) and "data" in result
    assert " /" not in result["command"] and '"/' not in json.dumps(result["settings"])
    assert path.stat().st_size < 300_000
