"""The model folder, checkpoints, exports, and what a command may do to a folder that holds earlier work."""
