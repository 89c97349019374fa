"""The MONAI bundle, installed as `sgunet_bundle` so that `sgunet bundle` can write it out."""
