"""The method in plain torch: convolution, networks, shape autoencoder and losses."""
