"""Images, data set layouts, session splits and augmentation. Internal."""
