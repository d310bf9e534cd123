"""The command line: arguments, streams and the exit status."""
