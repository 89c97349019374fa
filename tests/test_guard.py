import os
import shutil

import pytest
from dicom_files import write_series

from sgunet_plugin.cli import main
from sgunet_plugin.datasets.phantoms import make_phantom
from sgunet_plugin.guard import is_sealed, set_aside
from sgunet_plugin.imaging.io import read_mask, write_volume


@pytest.fixture
def segment(tmp_path, phantom_model, capsys):
    """Writes three files, of a scan that differs with the seed, and returns the warnings."""

    def run(seed, mask="mask.nii.gz"):
        scan, out = tmp_path / f"scan{seed}", tmp_path / "out"
        write_series(make_phantom(seed)[0], scan)
        files = ["-o", out / mask, "--volumes", out / "table.csv", "--preview", out / "picture.png"]
        main(["segment", *map(str, [scan, "--model", phantom_model, *files])])
        return capsys.readouterr().err.splitlines()

    return run


@pytest.mark.parametrize("mask", ["mask.nii.gz", "mask.dcm"])
def test_our_own_outputs_are_replaced_in_silence(segment, tmp_path, mask):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / mask).touch()
    assert segment(1, mask) == segment(2, mask) == []
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [mask, "picture.png", "table.csv"]


def test_a_changed_file_is_set_aside_even_if_its_size_and_time_are_kept(segment, tmp_path):
    segment(1)
    edited = {path.name: path.read_bytes()[::-1] for path in (tmp_path / "out").iterdir()}
    for path in (tmp_path / "out").iterdir():
        status = path.stat()
        path.write_bytes(edited[path.name])
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    warnings = segment(1)
    folders = [tmp_path / "out" / line.split("is now in ")[1] for line in warnings]
    assert {path.name: path.read_bytes() for folder in folders for path in folder.iterdir()} == edited
    assert all(is_sealed(tmp_path / "out" / name) for name in edited)


def test_a_copy_of_what_would_be_written_is_not_set_aside(segment, tmp_path):
    segment(1)
    shutil.copytree((tmp_path / "out").rename(tmp_path / "first"), tmp_path / "out", copy_function=shutil.copyfile)
    assert not is_sealed(tmp_path / "out" / "table.csv") and segment(1) == []


def test_a_file_that_was_edited_where_it_was_set_aside_is_kept_too(tmp_path):
    (tmp_path / "a").write_text("first")
    first = set_aside(tmp_path / "a")
    first.write_text("second")
    (tmp_path / "a").write_text("first")
    assert (set_aside(tmp_path / "a").read_text(), first.read_text()) == ("first", "second")


def test_one_scan_may_go_to_a_folder_but_not_over_itself(tmp_path, phantom_model):
    write_volume(make_phantom(1)[0], tmp_path / "a.1.nii.gz")
    command = ["segment", str(tmp_path / "a.1.nii.gz"), "--model", str(phantom_model), "-o"]
    main([*command, f"{tmp_path}/segs/"])
    assert read_mask(tmp_path / "segs" / "a.1.nii.gz").voxels.max() == 4
    with pytest.raises(SystemExit, match="would replace an input"):
        main([*command, str(tmp_path)])
