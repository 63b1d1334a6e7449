"""Each module is a task of bench/run.py, with ``add_arguments(parser)`` and ``run(arguments)``."""
