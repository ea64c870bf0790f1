"""What a kind of attention layer is: its geometry, and the mask within it."""
