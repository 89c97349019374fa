"""The model file, and everything between a scan and its mask. Nothing here imports torch."""
