"""Once a step: turns the batch into tasks, and gives each core a portion of them."""
