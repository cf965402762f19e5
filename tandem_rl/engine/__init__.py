"""What other projects import from vLLM and transformers: the decoder, the sampler, model files."""
