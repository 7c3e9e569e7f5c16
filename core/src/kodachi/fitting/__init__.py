"""Model construction, fitting and prediction."""
