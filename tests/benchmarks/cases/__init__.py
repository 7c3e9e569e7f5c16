"""One module for each area. Each has `cases()`, which yields `Case` objects."""
