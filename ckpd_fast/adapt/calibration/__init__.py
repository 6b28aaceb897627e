"""The first stage: one forward pass that gathers the input statistics of each linear layer."""
