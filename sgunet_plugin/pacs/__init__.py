"""The DICOM node of `sgunet serve`."""
