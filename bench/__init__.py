"""Benchmarks of flash_ext beside its peers. Run `python -m bench --help`."""
