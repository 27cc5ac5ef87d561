"""The same jobs in other libraries, and in plain array code. One module a workload."""
