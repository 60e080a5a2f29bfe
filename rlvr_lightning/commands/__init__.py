"""One file for each command. Each has `main(argv)`, which returns an exit code or None."""
