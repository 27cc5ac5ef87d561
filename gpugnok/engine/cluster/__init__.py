"""Shards on Dask workers.

On the client, `link` carries calls and enforces deadlines, and a `worker_group` records which
workers are alive and what each holds. `placement` and `executor` are what `Partitions` sees.

On each worker, a `shard_actor` answers `messages`. It keeps rows in a `shard_store`, and gives each
fit a `session` with a thread of its own, on which a `worker_fit` runs the ops. Workers merge their
sums through `peers`, or through an `nccl_group`. Dask is imported only once a cluster is used.
"""
