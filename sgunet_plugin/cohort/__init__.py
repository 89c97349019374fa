"""Segmenting a folder of scans: resumable, in shards, with one table and one page of previews."""
