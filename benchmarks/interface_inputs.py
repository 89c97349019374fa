"""The files that `interfaces.py` times each interface on, made once from one CT."""

import json
import os
import shutil
import subprocess
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from harness import SCRIPTS, SGUNET, make_ct
from PIL import Image

from sgunet_plugin.files import atomic_folder
from sgunet_plugin.imaging.io import read_mask, read_volume, write_volume

DATASET = "Dataset001_Benchmark"


@dataclass
class Inputs:
    """`scale` times the small inputs: a longer scan, or more of the short one."""

    work: Path
    source: Path | None
    scale: int
    slices: int
    scans: int

    @cached_property
    def scan(self) -> Path:
        path = self.work / f"scan_{self.scale}" / "scan_0000.nii.gz"
        if not path.exists():
            write_volume(make_ct(self.source, self.slices * self.scale), path)
        return path

    @cached_property
    def masks(self) -> tuple[Path, Path]:
        """The shipped model's mask, and a shifted copy."""
        first, second = (self.work / f"masks_{self.scale}" / f"{name}.nii.gz" for name in ("first", "second"))
        if not second.exists():
            subprocess.run([*SGUNET, "segment", self.scan, "-o", first], check=True, capture_output=True)
            mask = read_mask(first)
            write_volume(replace(mask, voxels=np.roll(mask.voxels, (1, 2, -3), (0, 1, 2))), second)
        return first, second

    @cached_property
    def study(self) -> Path:
        from dicom_series import write_ct_series

        if not (path := self.work / f"study_{self.scale}").exists():
            with atomic_folder(path) as folder:
                write_ct_series(read_volume(self.scan), folder)
        return path

    @cached_property
    def cohort(self) -> Path:
        if not (path := self.work / f"cohort_{self.scale}").exists():
            with atomic_folder(path) as folder:
                for number in range(self.scans * self.scale):
                    os.link(replace(self, scale=1).scan, folder / f"{number}.nii.gz")
        return path

    @cached_property
    def finished(self) -> Path:
        """The cohort's output folder, with nothing left to do."""
        path = self.work / f"finished_{self.scale}"
        subprocess.run([*SGUNET, "segment", self.cohort, "-o", path], check=True, capture_output=True)
        return path

    @cached_property
    def download(self) -> Path:
        """The cohort, laid out as CHAOS's CT is."""
        small = replace(self, scale=1)
        if not (path := self.work / f"download_{self.scale}").exists():
            with atomic_folder(path) as folder:
                for patient in (folder / "CT" / str(number + 1) for number in range(self.scans * self.scale)):
                    shutil.copytree(small.study, patient / "DICOM_anon", copy_function=os.link)
                    (patient / "Ground").mkdir()
                    for index, liver in enumerate(read_mask(small.masks[0]).voxels == 1):
                        Image.fromarray(liver).save(patient / "Ground" / f"liver_GT_{index:03d}.png")
        return path

    @property
    def patch(self) -> tuple[int, int, int]:
        return (32, 64, 64) if self.scale == 1 else (80, 128, 128)

    @cached_property
    def planned(self) -> Path:
        """The work folder, with a dataset in it that is preprocessed for the peer's plans."""
        from peers.nnunet_predictor import PLANS

        raw, preprocessed = (self.work / kind / DATASET for kind in ("raw", "preprocessed"))
        if (preprocessed / "gt_segmentations").exists():
            return self.work
        large = replace(self, scale=10)
        for file, name in ((large.scan, "imagesTr/case_0000.nii.gz"), (large.masks[0], "labelsTr/case.nii.gz")):
            (raw / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, raw / name)
        labels = {"background": 0} | {name: value for value, name in read_mask(large.masks[0]).names.items()}
        dataset = {"channel_names": {"0": "CT"}, "labels": labels, "numTraining": 1, "file_ending": ".nii.gz"}
        configuration = PLANS["configurations"]["3d_fullres"] | {
            "data_identifier": "3d_fullres",
            "batch_size": 2,
            "batch_dice": True,
        }
        plans = PLANS | {"dataset_name": DATASET, "plans_name": "nnUNetPlans"}
        plans |= {"configurations": {"3d_fullres": configuration}}
        preprocessed.mkdir(parents=True, exist_ok=True)
        (raw / "dataset.json").write_text(json.dumps(dataset))
        for name, content in {"dataset": dataset, "nnUNetPlans": plans, "dataset_fingerprint": {}}.items():
            (preprocessed / f"{name}.json").write_text(json.dumps(content))
        command = [SCRIPTS / "nnUNetv2_preprocess", "-d", "1", "-c", "3d_fullres", "-np", "1"]
        subprocess.run(command, check=True, capture_output=True)
        return self.work
