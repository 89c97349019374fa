"""Datasets in nnU-Net's raw layout: reading, checking and making them."""
