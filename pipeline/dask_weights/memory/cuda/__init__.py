"""Memory on a GPU, and the pinned staging through which bytes reach it."""
