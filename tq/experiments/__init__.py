"""The measurements behind the book. `python -m tq.experiments` runs them.

There are five families, each a package: distortion, quality, prompts, search and speed. A command such as
`needle` is a preset of one of them. To follow a command from its flags to its JSON, read in this order:

    __main__.py           the command line, whose flags are declared in harness/settings.py
    runner.py             the loop that computes, saves and resumes examples
    experiment.py         the interface that each family implements
    quality/__init__.py   a family's presets, beside experiment.py, which measures, and report.py, which draws
    results.py            the result file

The rest is shared: methods.py makes a cache from its name; harness/ has run folders, statistics, the timer
and model loading; data/ and fetch/ have the texts and vectors and their sources; paper.py has the numbers
quoted from the paper. Only an old file needs format1.py.
"""
