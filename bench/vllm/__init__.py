"""Stock vLLM beside vLLM with the plug-in, on seeded models of full size."""
