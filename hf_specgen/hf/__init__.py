"""Everything that depends on the insides of Transformers, including its private names."""
