"""Every setting, the presets, and how files and overrides become a checked config."""
