"""switchglu, llama.cpp and vLLM on one whole model and one card."""
