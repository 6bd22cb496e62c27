"""The double of `cupy.cuda.memory`."""


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"No room for {size:,} bytes.")
