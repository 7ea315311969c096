"""The methods that TurboQuant is compared with, one a file.

Those for a cache are written as a reader's own would be: `tq.kv.method` describes what that takes.
"""
