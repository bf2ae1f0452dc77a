"""The data types and protocols that all other folders share."""
