"""The small networks that drafters carry."""
