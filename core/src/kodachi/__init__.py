"""A plugin-based model zoo for tabular data, with leak-free model selection."""

# The names are in __init__.pyi, and each is imported on first use, so that the CLI starts quickly.
import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
