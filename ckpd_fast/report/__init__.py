"""Tables, plots and the HTML page, from stored results. Internal: use `ckpd report`."""
