"""One session, from its images to the next state.

`session.py` checks and reads the images, and runs one of two recipes: `base.py` or `incremental.py`. Both get their
images from `views.py`, and hand an objective to `loop.py`.
"""
