"""An index in shards, built and searched on Ray. Ray does all scheduling, transport and restarting."""

from nearbound.distributed.building import build
from nearbound.distributed.sharded import ShardedIndex

__all__ = ["ShardedIndex", "build"]
