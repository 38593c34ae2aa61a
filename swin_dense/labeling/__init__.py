"""`predict --save-labels`: predictions as a dataset for training and for annotation tools."""
