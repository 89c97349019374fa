"""The manual's commands and snippets, run as written, in a folder that holds the files that they name."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

import published_layouts
import pytest
from dicom_files import write_series
from pydicom import dcmread

from sgunet_plugin.cli import COMMANDS, main
from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid, write_phantom_dataset
from sgunet_plugin.findings import Code
from sgunet_plugin.imaging.io import write_volume
from sgunet_plugin.reports.measurements import Status
from sgunet_plugin.reports.phase import Phase
from sgunet_plugin.reports.record import IDENTIFIERS
from sgunet_plugin.reports.table import COLUMNS

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "bundle/docs/README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
QUICK = {"docs/segmenting.md", "docs/evaluating.md"}
GRID = phantom_grid((16, 30, 36), (10, 8, 8.8))
#: Commands that install, or never end, or need a cluster or Docker. Tests of their own stand in.
ELSEWHERE = re.compile(
    r"pip install|-m venv|activate$|^make |^cp |monailabel|^sbatch|--scheduler|build/app|^sgunet serve"
)
#: Trainings are cut to two small steps, and benchmarks stop once they have read their options.
SHELL = r"""
set -e
brief() {
    local words=() skip=
    for word; do
        case $skip$word in +*) skip= ;; --minutes | --epochs) skip=+ ;; *) words+=("$word") ;; esac
    done
    "${words[@]}" --epochs 1 --steps_per_epoch 2 --batch_size 2 --patch_size 16,32,32 --workers 0 --device cpu
}
python() {
    case "$*" in
    *"run training"*) brief "$PYTHON" "$@" ;;
    benchmarks/*) "$PYTHON" -c "$OPTIONS_ONLY" "$@" ;;
    *sgunet_plugin.deploy*) "$DEPLOY_PYTHON" "$@" ;;
    *) "$PYTHON" "$@" ;;
    esac
}
.venv-deploy/bin/python() { python "$@"; }
torchrun() { brief command torchrun --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 "$@"; }
nnUNetv2_train() {
    [ -d preprocessed ] || nnUNetv2_plan_and_preprocess -d 1 -c 3d_fullres -np 1 -npfp 1
    command nnUNetv2_train "${@/DATASET_ID/1}" -device cpu
}
"""
OPTIONS_ONLY = """
import argparse, runpy, sys
parse = argparse.ArgumentParser.parse_args
argparse.ArgumentParser.parse_args = lambda parser: parse(parser) and sys.exit()
del sys.argv[0]
sys.path.insert(0, "benchmarks")
runpy.run_path(sys.argv[0], run_name="__main__")
"""
#: What a page's snippets take as given.
GIVEN = {
    "docs/volumetry.md": "print('patient_id,age\\n007,61', file=open('clinical.csv', 'w'), flush=True)",
    "docs/segmenting.md": "import nibabel\nimage = nibabel.load('t2.nii.gz')",
    "docs/backbones.md": """
import monai, torch
network, device, patch_size = monai.networks.nets.BasicUNet(2, 1, 5), "cpu", (32, 32)
criterion = monai.losses.DiceCELoss(to_onehot_y=True, softmax=True)
batches = [(torch.rand(2, 1, 32, 32), torch.randint(5, (2, 1, 32, 32)))] * 3
""",
}


def blocks(page):
    return re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def like_mr(scan):
    return replace(scan, voxels=(scan.voxels + 150).clip(0, 400))


def write_scans(folder):
    scan, mask = make_phantom(5, GRID)
    for name in ("scan.nii.gz", "scans/a.nii.gz", "IN/a.nii.gz"):
        write_volume(scan, folder / name)
    for name in ("t2.nrrd", "t2.nii.gz"):
        write_volume(like_mr(scan), folder / name)
    for name in ("prediction.nii.gz", "reference.nii.gz", "MASKS/phantom_05.nii.gz"):
        write_volume(mask, folder / name)
    write_series(scan, folder / "DICOM")
    shutil.make_archive(folder / "study", "zip", folder / "DICOM")


def write_datasets(folder):
    for name in ("DATASET", "raw/Dataset001_Phantoms"):
        write_phantom_dataset(folder / name, 5, 1, GRID)
    for seed in range(5):
        for part, volume in zip(("images", "masks"), make_phantom(seed, GRID), strict=True):
            write_volume(volume, folder / "my_cases" / part / f"{seed}.nii.gz")
    published_layouts.chaos_ct(folder / "CHAOS", range(1, 6))
    published_layouts.chaos_mr(folder / "CHAOS", range(1, 6), appearance=like_mr)
    for write, name in ((published_layouts.lits, "LiTS"), (published_layouts.nih_pancreas, "Pancreas-CT")):
        write(folder / name, range(1, 6))
    published_layouts.ircadb(folder, range(1, 5))


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=() if page in QUICK else pytest.mark.full) for page in PAGES if blocks(page)]
)
def test_a_pages_commands_and_snippets_run(page, tmp_path, request):
    text = "".join(code for _, code in blocks(page))
    write_scans(tmp_path)
    write_datasets(tmp_path)
    shutil.copytree(tmp_path / "DICOM", tmp_path / "study")
    if "--series 2" in text:
        study = dcmread(next((tmp_path / "study").iterdir())).StudyInstanceUID
        write_series(make_phantom(6, GRID)[0], tmp_path / "study" / "second", SeriesNumber=9, StudyInstanceUID=study)
    for name in ("bundle", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    if "--data_root DATA" in text:
        (tmp_path / "DATA").symlink_to(request.getfixturevalue("real_data"))
    environment = os.environ | {f"nnUNet_{name}": str(tmp_path / name) for name in ("raw", "preprocessed", "results")}
    environment |= {"SGUNET_EPOCHS": "1", "SGUNET_STEPS_PER_EPOCH": "2", "nnUNet_n_proc_DA": "1"}
    environment |= {"PYTHON": sys.executable, "OPTIONS_ONLY": OPTIONS_ONLY}
    environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), environment["PATH"]])
    if "sgunet_plugin.deploy" in text:
        environment["DEPLOY_PYTHON"] = str(request.getfixturevalue("deploy_python"))
    for language, code in blocks(page):
        if language == "sh":
            lines = [line for line in code.replace("\\\n", "").splitlines() if not ELSEWHERE.search(line)]
            command = ["bash", "-c", "\n".join([SHELL, *lines])]
        else:
            command = [sys.executable, "-c", f"{GIVEN.get(page, '')}\n{code}"]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, f"{code}\n{result.stdout[-1500:]}\n{result.stderr[-3000:]}"


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_its_heading(page):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.is_file(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_the_reference_has_every_code_column_and_status():
    findings, table = (re.findall(r"`(\w+)`", (ROOT / f"docs/{page}.md").read_text()) for page in ("findings", "table"))
    assert {*Code} <= {*findings} and {*COLUMNS, *IDENTIFIERS, *Status, *Phase} <= {*table}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_help_has_an_example_that_it_accepts(name, capsys, monkeypatch):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    example = capsys.readouterr().out.partition("Example: sgunet")[2].split()
    monkeypatch.setattr(COMMANDS[name], "run", lambda options: print(options.command))
    main(example)
    assert capsys.readouterr().out == f"{name}\n"
