"""The activities of an item, and the link between them and the body that runs beside them."""
