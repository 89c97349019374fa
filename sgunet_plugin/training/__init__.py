"""The alternating step, planning, augmentation, optimisers and export."""
