"""The lossless codec: what it saves in training, how fast it is, and what it costs at worst."""
