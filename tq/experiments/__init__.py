"""The measurements behind the book. `python -m tq.experiments` runs them.

Each result has one module or package, named after it. In a package, `experiment.py` measures and `report.py`
draws the figures and tables. The rest is shared:

    experiment.py, runner.py   the interface that an experiment implements, and the loop that runs one
    methods.py, indexes.py     the KV caches and the search indexes that `--methods` names
    harness/                   settings, run folders, result files, statistics and running a model
    data/                      texts, vectors and benchmark prompts
    fetch/                     their public sources, and the cache that they are downloaded to
    paper.py                   the numbers quoted from the paper
    style.py                   the plot style
"""
