"""One module per file format. `skimpute.io._registry` maps formats to readers and writers."""
