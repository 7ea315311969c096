"""Saving leaves a path as `open(path, "w")` would, and a file without its checksum is damaged."""

import json
import os

import pytest
import torch

import tq
from tests.kv.helpers import feed
from tests.tiny import tiny_model, tokens
from tq import files
from tq.experiments.harness.store import write_atomically
from tq.kv.saving import FORMAT


def write_tensors(path, content):
    files.write(path, "cache", "1", {}, {"x": torch.tensor(list(content))})


def write_plainly(path, content):
    path.write_bytes(content)


@pytest.mark.parametrize("write", [write_tensors, write_atomically, write_plainly])
def test_modes_and_links_are_as_a_plain_write_leaves_them(write, tmp_path):
    path, link, before = tmp_path / "file", tmp_path / "link", os.umask(0o027)
    link.symlink_to("file")
    try:
        write(link, b"first")
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640
    first = path.read_bytes()
    path.chmod(0o664)
    write(link, b"second")
    assert path.stat().st_mode & 0o777 == 0o664 and path.read_bytes() != first
    assert link.is_symlink() and sorted(tmp_path.iterdir()) == [path, link]


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        write_tensors(path, b"x")
    assert path.is_fifo()


def test_a_flipped_bit_in_the_checksums_key_does_not_switch_the_check_off(tmp_path):
    write_tensors(path := tmp_path / "file", b"x")
    path.write_bytes(path.read_bytes().replace(b"sha256", b"sha257"))
    with pytest.raises(ValueError, match="is damaged"):
        files.read(path, "cache", "1")


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers["0"].update(length=960),
        lambda layers: layers["1"]["keys"].update(coded=150),
        lambda layers: layers["1"]["keys"].update(origin=-800),
        lambda layers: layers["1"]["values"].update(recent_start=0),
        lambda layers: layers.pop("1"),
    ],
)
def test_a_caches_counts_must_fit_its_tensors_whatever_its_checksum_says(change, tmp_path):
    model, path = tiny_model(), tmp_path / "file"
    feed(model, cache := tq.TurboQuantCache(model, "book-3", "torch"), tokens(160), 160)
    cache.save(path)
    header, tensors = files.read(path, "cache", FORMAT)
    change(layers := json.loads(header["layers"]))
    files.write(path, "cache", FORMAT, header | {"layers": json.dumps(layers)}, tensors)
    with pytest.raises(ValueError, match="do not fit the counts"):
        tq.TurboQuantCache.load(path, model, backend="torch")
