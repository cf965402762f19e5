"""The language model: its shapes, the decoder, the sampler, chat templates and devices."""
