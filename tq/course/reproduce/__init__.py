"""What the notebook "Reproduce it yourself" calls.

job.py has its steps, runs.py the runs that a choice has had, needs.py what a run downloads and installs, and
items.py the figures and tables on offer, with how far a reader's numbers can be compared with the others.
"""

from tq.course.reproduce.job import Job

__all__ = ["Job"]
