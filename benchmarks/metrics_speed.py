"""Time our metrics beside MONAI's, on a 512×512×220 pair of masks in memory: a phantom's, and a shifted copy."""

import timeit
from dataclasses import replace

import numpy as np
from harness import SIDE, SLICES, SPACING
from peers import monai_metrics

from sgunet_plugin.datasets.phantoms import make_phantom, phantom_grid
from sgunet_plugin.evaluation.metrics import score_case


def main() -> None:
    reference = make_phantom(grid=phantom_grid((SLICES, SIDE, SIDE), SPACING), noise_hu=0)[1]
    prediction = replace(reference, voxels=np.roll(reference.voxels, (1, 2, -3), (0, 1, 2)))
    labels = {value: value for value in reference.names}

    def ours() -> list[list[float | None]]:
        scores = score_case(prediction, reference, labels).values()
        return [[organ[metric] for metric in ("dice", "assd_mm", "mssd_mm")] for organ in scores]

    def monai() -> list[list[float]]:
        return monai_metrics.score([prediction.voxels, reference.voxels], labels, SPACING)

    print(f"Largest difference: {np.abs(np.subtract(ours(), monai())).max():.1e}")
    for name, score in (("Ours, six metrics", ours), ("MONAI's Dice, ASSD and MSSD", monai)):
        print(f"{name}: {timeit.timeit(score, number=1):.2f} s")


if __name__ == "__main__":
    main()
