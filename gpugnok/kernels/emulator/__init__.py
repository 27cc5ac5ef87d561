"""Devices that run the CUDA sources on the host, to prove their logic. They prove no speed."""
