"""DICOM series in, SEG and RTSTRUCT out. Import from the submodules: this file loads nothing."""
