import json
from pathlib import Path

import pytest

from tq.course import recorded
from tq.experiments.results import read_result, write_report

VERSION_1 = Path(__file__).parent / "result_format_1.json"
RECORDED = sorted((Path(__file__).parents[3] / "book/results").glob("*.json"))


def test_a_version_1_file_still_opens_and_draws(tmp_path):
    result = read_result(VERSION_1)
    write_report(result, tmp_path)
    assert read_result(tmp_path / "distortion.json") == result
    error = sum(result["summary"]["views"]["given"]["methods"]["mse"][0]["d_mse"]) / 2
    assert f"| mse | 1 | 2.000 | {error:.3f} |" in (tmp_path / "errors-given.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "text, cause", [('{"format": 2}', "has format 2"), ("[]", "no format version"), ("{", "not a result")]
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
