"""Write a Volume as the DICOM files that a scanner would, for tests and benchmarks."""

from copy import deepcopy

import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmwrite, uid
from scipy.spatial.transform import Rotation

from sgunet_plugin.imaging.volume import LPS_TO_RAS, Grid

SOP_CLASSES = {"CT": uid.CTImageStorage, "MR": uid.MRImageStorage, "PT": uid.PositronEmissionTomographyImageStorage}
ENHANCED_SOP_CLASSES = {"CT": uid.EnhancedCTImageStorage, "MR": uid.EnhancedMRImageStorage}
FUNCTIONAL_GROUPS = {
    "PlanePositionSequence": ["ImagePositionPatient"],
    "PlaneOrientationSequence": ["ImageOrientationPatient"],
    "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
    "PixelValueTransformationSequence": ["RescaleSlope", "RescaleIntercept"],
}


def write_series(volume, folder, **tags):
    """One file for each slice of `volume`; returns their paths in slice order. `tags` go by DICOM keyword."""
    return save(make_slices(volume, **tags), folder)


def make_slices(volume, **tags):
    """Yield a dataset for each slice of a 16-bit volume, as a new series of a new study unless `tags` say otherwise."""
    affine, spacing = LPS_TO_RAS @ volume.grid.affine, volume.grid.spacing
    modality = tags.get("Modality") or volume.modality or "CT"
    along_row, down_column = affine[:3, 2] / spacing[2], affine[:3, 1] / spacing[1]
    shared = {
        "SpecificCharacterSet": "ISO_IR 100",
        "PatientName": "Phantôme^Abdominal",
        "PatientID": "PHANTOM-ID",
        "PatientBirthDate": "19700101",
        "PatientSex": "O",
        "StudyInstanceUID": uid.generate_uid(),
        "StudyDate": "20200102",
        "StudyTime": "030405",
        "StudyID": "1",
        "AccessionNumber": "PHANTOM-ACC",
        "ReferringPhysicianName": "",
        "SeriesInstanceUID": uid.generate_uid(),
        "SeriesNumber": 2,
        "FrameOfReferenceUID": uid.generate_uid(),
        "PositionReferenceIndicator": "",
        "Modality": modality,
        "Manufacturer": "",
        "SOPClassUID": SOP_CLASSES[modality],
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "PatientPosition": "HFS",
        "AcquisitionNumber": 1,
        "ImageOrientationPatient": decimals([*along_row, *down_column]),
        "PixelSpacing": decimals(spacing[1:]),
        "SliceThickness": decimals(spacing)[0],
        "RescaleSlope": volume.slope,
        "RescaleIntercept": volume.intercept,
    }
    for index, position in enumerate(volume.grid.positions(0)):
        own = {
            "SOPInstanceUID": uid.generate_uid(),
            "InstanceNumber": index + 1,
            "ImagePositionPatient": decimals(affine[:3, 3] + position * affine[:3, 0]),
        }
        dataset = Dataset()
        dataset.update(shared | own | tags)
        dataset.file_meta = FileMetaDataset()
        dataset.set_pixel_data(volume.voxels[index], "MONOCHROME2", 16, generate_instance_uid=False)
        yield dataset


def make_enhanced(slices):
    """The same slices as one multi-frame dataset. What they all share goes in the shared functional groups."""
    slices = list(slices)
    dataset = deepcopy(slices[0])
    dataset.SOPClassUID = ENHANCED_SOP_CLASSES[dataset.Modality]
    dataset.NumberOfFrames = len(slices)
    dataset.PixelData = b"".join(image.PixelData for image in slices)
    shared, frames = Dataset(), [Dataset() for _ in slices]
    for group, keywords in FUNCTIONAL_GROUPS.items():
        items = [Dataset({image[keyword].tag: image[keyword] for keyword in keywords}) for image in slices]
        owners = [shared] if all(item == items[0] for item in items) else frames
        for owner, item in zip(owners, items, strict=False):
            setattr(owner, group, [item])
        for keyword in keywords:
            del dataset[keyword]
    dataset.SharedFunctionalGroupsSequence = [shared]
    dataset.PerFrameFunctionalGroupsSequence = frames
    return dataset


def save(datasets, folder, name="IM{:04d}.dcm"):
    """Write each dataset in the transfer syntax that its `file_meta` states, and return the paths."""
    paths = []
    for index, dataset in enumerate(datasets):
        paths.append(folder / name.format(index))
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        dataset.preamble = bytes(128)
        dataset.file_meta.FileMetaInformationGroupLength = 0
        dataset.file_meta.MediaStorageSOPClassUID = dataset.SOPClassUID
        dataset.file_meta.MediaStorageSOPInstanceUID = dataset.SOPInstanceUID
        dcmwrite(paths[-1], dataset, enforce_file_format=bool(dataset.SOPInstanceUID and dataset.SOPClassUID))
    return paths


def oriented_grid(grid, angles=(0, 0, 0), descending=False, tilt=0):
    """An axial grid, tilted, perhaps with its slices reversed, then turned about x, y and z. All in degrees."""
    axes = grid.affine[:3, :3].copy()
    axes[:, 1:] = Rotation.from_euler("x", tilt, degrees=True).as_matrix() @ axes[:, 1:]
    axes[:, 0] *= -1 if descending else 1
    affine = np.eye(4)
    affine[:3, :3] = Rotation.from_euler("xyz", angles, degrees=True).as_matrix() @ axes
    affine[:3, 3] = -affine[:3, :3] @ (np.array(grid.shape) - 1) / 2
    return Grid(grid.shape, affine, grid.slice_positions)


def decimals(numbers):
    return [f"{number:.6f}" for number in np.asarray(numbers)]
