"""Handing a chapter's results to the scoreboard, which reads them by name from the saved notebook."""

from IPython.display import display

METADATA_KEY = "tq.scoreboard"


def for_scoreboard(**results: float) -> None:
    """Save named numbers in the cell's output, as `for_scoreboard(circle_error=0.0128)`. Nothing is shown."""
    # The numbers are the metadata of an output that has no data, so there is nothing for a viewer to draw.
    display({}, raw=True, metadata={METADATA_KEY: {name: float(value) for name, value in results.items()}})
