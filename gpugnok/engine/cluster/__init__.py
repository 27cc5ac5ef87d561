"""Shards on Dask workers.

`link` carries calls and watches deadlines; a `keeper` holds shards on each worker; a `crew` is the
client's record of its keepers; `placement` and `executor` are what `Partitions` sees. Dask is
imported only once a cluster is used.
"""
