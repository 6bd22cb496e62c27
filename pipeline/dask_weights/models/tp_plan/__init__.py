"""Rules that a user gives in the form of transformers' `tp_plan`: {"layers.*.mlp.up_proj": "colwise"}."""
