"""The tool boundary: advice and a record, before the kernel has its say."""
