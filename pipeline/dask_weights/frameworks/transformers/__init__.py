"""`dw.from_pretrained`: transformers builds and cuts the model, and we read what it asks for."""
