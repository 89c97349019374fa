"""Turning published datasets into nnU-Net's raw layout. A module for each lists its cases; `write` stores them."""
