"""Input size limits. Exceeding one raises `LimitError` immediately."""

MAX_CLASSES = 1_000
MAX_CATEGORIES = 1_000_000
MAX_COLUMNS = 100_000
MAX_CANDIDATES = 10_000
MAX_FOLDS = 1_000
MAX_SUBGROUPS = 1_000
MAX_PREDICTION_BYTES = 16 * 2**30
MAX_MODEL_FILE_BYTES = 16 * 2**30
MAX_RENDERED_NODES = 2_047
MAX_TREE_SHAP_PATH_CELLS = 2**23  # depth × half the columns on a path × values in a leaf
MAX_MODEL_DOCUMENT_BYTES = 2**28  # the JSON document in a model file
MAX_MODEL_NESTING = 32
MAX_BACKGROUND_ROWS = 256  # a larger SHAP background is subsampled
MAX_ESTIMATORS = 100_000
MAX_ONE_HOT_MATRIX_BYTES = 4 * 2**30  # the input of a scikit-learn estimator
MAX_COEFFICIENTS = 10_000_000
MAX_BOOSTING_ROUNDS = 1_000_000
MAX_BOOSTED_LEAVES = 2**15  # per tree
MAX_EXPORTED_TREE_VALUES = 2**29  # nodes × values; the leaves alone fill ONNX's 2 GiB
MAX_TREE_ROWS = 2**31 - 1
MAX_LINE_BYTES = 2**24  # of a text file
MAX_COMPRESSION_RATIO = 250
MAX_OVERCOMPRESSED_BYTES = 2**27  # consecutive output that may exceed MAX_COMPRESSION_RATIO
