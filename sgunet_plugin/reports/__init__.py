"""What is made from a `Result`: measurements, tables, previews and files. This file loads nothing."""
