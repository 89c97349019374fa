"""Volumes, their geometry and their file formats. Nothing here imports torch."""
