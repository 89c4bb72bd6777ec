"""The only users of the image, tokenizer and TensorFlow libraries."""
