"""The model file, which docs/model-files.md describes."""

from kodachi.serialization.model_file import SavedModel, read_model, write_model

__all__ = ["SavedModel", "read_model", "write_model"]
