"""CHAOS CT to NIfTI with SimpleITK, checking nothing: `simpleitk_import.py SOURCE OUT`."""

import sys
from pathlib import Path

import SimpleITK as sitk

source, output = map(Path, sys.argv[1:])
output.mkdir()
for patient in source.glob("CT/*"):
    scan = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(patient / "DICOM_anon"))
    mask = sitk.ReadImage(sorted((patient / "Ground").iterdir())) > 0
    mask.CopyInformation(scan)
    sitk.WriteImage(scan, output / f"{patient.name}_0000.nii.gz")
    sitk.WriteImage(mask, output / f"{patient.name}.nii.gz")
