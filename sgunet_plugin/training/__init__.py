"""The alternating step, the MONAI engine and transforms, and export."""
