"""A search index. `index` is the class, `centring` chooses its means, and `planes` holds its codes."""

from tq.index.index import Index

__all__ = ["Index"]
