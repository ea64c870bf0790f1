"""What is run: the layers of models, batches for them, and their tensors."""
