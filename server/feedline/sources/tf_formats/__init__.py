"""The readers of TFRecord, ArrayRecord and TFDS. They need no TensorFlow."""
