"""fedspan: serverless federated learning for PyTorch."""
