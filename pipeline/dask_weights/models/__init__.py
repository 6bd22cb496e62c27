"""What a tensor is: its role, the rules that give it one, and how it may be cut."""
