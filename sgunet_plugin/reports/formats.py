"""The formats, and the schemes of names. The command's help needs these, so this module loads no library."""

from sgunet_plugin.errors import InputError

FORMATS = {"nii.gz": ".nii.gz", "nii": ".nii", "nrrd": ".nrrd", "mha": ".mha", "seg": ".dcm", "rtstruct": ".dcm"}
NAME_SCHEMES = ("totalsegmentator", "tg263")
#: The DICOM objects that stand for a result in an archive, and how each one's file name ends.
RESULTS = {"seg": "", "sr": "_report", "sc": "_preview", "rtstruct": "_contours"}
USUAL_RESULTS = "seg,sr,sc"


def parse_results(text: str) -> tuple[str, ...]:
    chosen = {name.strip() for name in text.lower().split(",")}
    if not chosen <= set(RESULTS):
        raise InputError(f"--results must be some of {', '.join(RESULTS)}, with commas between, not {text!r}")
    if "sr" in chosen and "seg" not in chosen:
        raise InputError("the report refers to the SEG; add seg to --results")
    return tuple(name for name in RESULTS if name in chosen)


def check_name_scheme(names: str | None) -> None:
    if names not in (None, *NAME_SCHEMES):
        raise InputError(f"the names must be {' or '.join(NAME_SCHEMES)}, not {names!r}")
