"""A usual MONAI pipeline: SegResNet at 3 mm, with random weights and six classes. `monai_inference.py SCAN OUT`"""

import sys

import torch
from monai import transforms
from monai.inferers import sliding_window_inference
from monai.networks.nets import SegResNet


@torch.no_grad()
def main(scan: str, output: str, device: str = "cpu") -> None:
    network = SegResNet(3, 32, 1, 6, blocks_down=(1, 2, 2, 4), blocks_up=(1, 1, 1)).eval().to(device)
    before = transforms.Compose(
        [
            transforms.LoadImaged("image", ensure_channel_first=True),
            transforms.Orientationd("image", "RAS"),
            transforms.Spacingd("image", (3, 3, 3)),
            transforms.NormalizeIntensityd("image", nonzero=True),
        ]
    )
    item = before({"image": scan})
    logits = sliding_window_inference(item["image"][None].to(device), (96, 96, 96), 1, network, 0.25, "gaussian")
    item["pred"] = logits[0].argmax(0, keepdim=True).cpu()
    item = transforms.Invertd("pred", before, "image", nearest_interp=True)(item)
    transforms.SaveImaged("pred", output_dir=output, output_dtype="uint8", print_log=False)(item)


if __name__ == "__main__":
    main(*sys.argv[1:])
