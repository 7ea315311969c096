"""Without this file, a package named `tests` anywhere on the path, such as IPython 7's, would hide ours."""
