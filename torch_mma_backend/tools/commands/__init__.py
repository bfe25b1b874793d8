"""The subcommands of `torch-mma`. Each imports torch only when it runs, so that `--help` is quick."""
