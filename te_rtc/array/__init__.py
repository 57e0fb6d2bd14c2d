"""The public functions. Each names an operator and hands it its arrays."""
