"""From what a user points at to the files that they asked for: one scan, or a cohort. Nothing here imports torch."""
