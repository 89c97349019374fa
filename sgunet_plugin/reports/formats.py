"""A mask's formats, and the schemes of names. The command's help needs these, so this module loads nothing."""

FORMATS = {"nii.gz": ".nii.gz", "nii": ".nii", "nrrd": ".nrrd", "mha": ".mha", "seg": ".dcm", "rtstruct": ".dcm"}
NAME_SCHEMES = ("totalsegmentator", "tg263")
