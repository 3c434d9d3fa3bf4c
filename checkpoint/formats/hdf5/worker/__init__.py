"""The process in which libhdf5 parses untrusted files, so that a crash or a loop ends only this.

It runs as a package of its own and imports nothing else of fsio, which keeps its start short.
"""
