"""Operating a model that is on a cluster, from the process that loaded it or from any other."""
