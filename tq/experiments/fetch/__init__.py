"""Getting the experiments' data from pinned public sources into a cache folder.

`sources.py` is the table of files, checksums and licences, and `files.py` says what a line of it is.
`conversions.py` and `longbench_rows.py` turn downloads into the files that the experiments read.
`cache.py` gets what the folder lacks, for an experiment or for the command in `command.py`.
"""
