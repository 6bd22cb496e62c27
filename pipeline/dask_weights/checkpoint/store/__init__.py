"""Our zarr form of a checkpoint, as docs/store-format.md lays it down."""
