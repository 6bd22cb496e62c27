"""The workers' side: the shards, and the tasks that fill and use them."""
