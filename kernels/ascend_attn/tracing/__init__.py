"""What `torch.compile` and fake tensors see of the operations."""
