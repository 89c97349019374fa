"""The MONAI Deploy application. It needs the `[deploy]` extra."""
