from dask_weights.cli import main

main()
