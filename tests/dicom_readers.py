"""Read a SEG or an RTSTRUCT back, in patient space, with none of the code that wrote it."""

import numpy as np
from nibabel.affines import apply_affine
from pydicom import dcmread
from skimage.draw import polygon2mask

from sgunet_plugin.imaging.volume import LPS_TO_RAS


def read_seg(path, grid):
    """Segment numbers on `grid`, from the frames and the positions that the file states."""
    dataset = dcmread(path)
    frames = dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    shared = dataset.SharedFunctionalGroupsSequence[0]
    cosines = np.reshape(shared.PlaneOrientationSequence[0].ImageOrientationPatient, (2, 3))
    steps = cosines[::-1] * np.reshape(shared.PixelMeasuresSequence[0].PixelSpacing, (2, 1))
    labels = np.zeros(grid.shape, np.uint16)
    for frame, groups in zip(frames, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        segment = (groups.get("SegmentIdentificationSequence") or shared.SegmentIdentificationSequence)[0]
        points = groups.PlanePositionSequence[0].ImagePositionPatient + np.argwhere(frame) @ steps
        if len(points):
            index, pixels = locate(points, grid)
            labels[index, *pixels.round().astype(int).T] = segment.ReferencedSegmentNumber
    return labels


def read_rtstruct(path, grid):
    """ROI numbers on `grid`, filled by scikit-image, with every contour taken as solid."""
    labels = np.zeros(grid.shape, np.uint16)
    for roi in dcmread(path).ROIContourSequence:
        for contour in roi.get("ContourSequence", []):
            index, polygon = locate(np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)), grid)
            labels[index][polygon2mask(grid.shape[1:], polygon)] = roi.ReferencedROINumber
    return labels


def area(polygon):
    (y, x), (next_y, next_x) = polygon.T, np.roll(polygon, 1, axis=0).T
    return abs(x @ next_y - y @ next_x) / 2


def locate(points, grid):
    """The one slice of `grid` in which these LPS points lie, and their (row, column) in it."""
    indices = apply_affine(np.linalg.inv(LPS_TO_RAS @ grid.affine), points)
    index = abs(grid.positions(0) - indices[0, 0]).argmin()
    np.testing.assert_allclose(indices[:, 0], grid.positions(0)[index], atol=0.05)
    return index, indices[:, 1:]
