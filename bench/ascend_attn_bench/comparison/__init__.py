"""A whole model, served with stock attention and with ours, under the same load."""
