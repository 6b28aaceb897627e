"""The second stage: from statistics to the layers that get adapters, and their factors."""
