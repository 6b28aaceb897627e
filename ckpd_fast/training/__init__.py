"""One session, from its images to the next state; and scoring. `session.py` reads in the order that it runs."""
