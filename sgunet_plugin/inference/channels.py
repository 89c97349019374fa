"""nnU-Net's naming of a case's images: `CASE_0000.nii.gz`, `CASE_0001.nii.gz`, and so on."""

import re
from pathlib import Path

from sgunet_plugin.errors import InputError
from sgunet_plugin.imaging.io import list_volumes, volume_stem

CHANNEL_NAME = re.compile(r"(.+)_(\d{4})")


def channel_files(first: Path, channels: int) -> list[Path]:
    """`first` and, for a model with several channels, its siblings."""
    if channels == 1:
        return [first]
    stem = volume_stem(first)
    if not stem.endswith("_0000"):
        raise InputError(f"{first}: the model takes {channels} images; give CASE_0000, with the others beside it")
    return [first.with_name(f"{stem[:-4]}{channel:04d}{first.name[len(stem) :]}") for channel in range(channels)]


def first_channel_files(folder: Path, channels: int) -> list[Path]:
    """One file for each scan in a folder."""
    files = list_volumes(folder)
    if channels == 1:
        return files
    return [file for file in files if not (match := CHANNEL_NAME.fullmatch(volume_stem(file))) or match[2] == "0000"]
