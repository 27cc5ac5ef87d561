"""Shards on Dask workers.

`link` carries calls and watches deadlines; a `actor` holds shards on each worker; a `group` is the
client's record of its shard actors; `placement` and `executor` are what `Partitions` sees. Dask is
imported only once a cluster is used.
"""
