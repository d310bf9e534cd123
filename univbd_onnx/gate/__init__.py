"""Many models in one run: finding them, the policy, the cache and the workers. Only a worker imports torch."""
