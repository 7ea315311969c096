"""Getting the experiments' data from pinned public sources into a cache folder.

`sources.toml` is the table of files, checksums and licences, and `sources.py` reads it. `cache.py` gets what
the folder lacks, and `conversions.py` turns downloads into the files that the experiments read.
"""
