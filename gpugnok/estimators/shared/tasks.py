"""The tasks that models do. Catalogs and exported model files store these names."""

CLASSIFICATION, REGRESSION = SUPERVISED = "classification", "regression"
CLUSTERING, PROJECTION, FORECASTING = "clustering", "projection", "forecasting"
