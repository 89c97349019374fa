"""Read a DICOM folder and write an empty, compressed mask, with SimpleITK."""

import sys

import SimpleITK as sitk

scan = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(sys.argv[1]))
mask = sitk.Image(scan.GetSize(), sitk.sitkUInt8)
mask.CopyInformation(scan)
sitk.WriteImage(mask, sys.argv[2], True)
