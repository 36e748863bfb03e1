"""switchglu beside llama.cpp, on one GGUF file."""
