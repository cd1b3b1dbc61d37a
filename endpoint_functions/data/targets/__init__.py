"""What is predicted: reading it at a site, and encoding it for the model."""
