"""Shards on Dask workers.

`link` carries calls and enforces deadlines. A `shard_actor` holds the shards on each worker, and a
`worker_group` is the client's record of those actors. `placement` and `executor` are what
`Partitions` sees. Dask is imported only once a cluster is used.
"""
