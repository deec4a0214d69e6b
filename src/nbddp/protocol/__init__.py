"""The records that cross between processes, and the codec that carries them."""
