"""The pieces that the MONAI bundle's configs compose: engine, handlers, run folder and inference transforms."""
